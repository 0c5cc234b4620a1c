"""Plots a run's loss and rewards, step by step."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from vabs_fast.utils.filesystem import translate_write_errors

_PANELS = {
    "loss": "Loss",
    "mean_token_accuracy": "Token accuracy",
    "reward": "Reward",
    "rewards/correctness/mean": "Correctness",
    "rewards/format/mean": "Format",
    "calls": "Calls an episode",
    "grad_norm": "Gradient's norm",
}


def select_metrics(line: Mapping[str, float]) -> list[str]:
    """Returns the names of the figures worth showing. GRPO's loss is not one, since it is always zero."""
    return [name for name in _PANELS if name in line and not (name == "loss" and "reward" in line)]


def plot_curves(history: Sequence[Mapping[str, float]], path: Path) -> None:
    from matplotlib.figure import Figure

    names = select_metrics(history[-1])
    figure = Figure(figsize=(3.4 * len(names), 3), layout="constrained")
    steps, window = [line["step"] for line in history], np.ones(max(1, len(history) // 10))
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        values = [line[name] for line in history]
        smooth = np.convolve(values, window, "same") / np.convolve(np.ones(len(values)), window, "same")
        axes.plot(steps, values, ".", color="C0", alpha=0.35)
        axes.plot(steps, smooth, color="C0")
        axes.set(title=_PANELS[name], xlabel="Step")
        axes.grid(alpha=0.3)
    with translate_write_errors(path):
        figure.savefig(path, dpi=120)
