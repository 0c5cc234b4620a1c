"""Formats and plots evaluation summaries."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from vabs_fast.errors import InputError, require_extra, sanitize_text
from vabs_fast.evaluate.reliability import CONFIDENT, Bin, Confident
from vabs_fast.evaluate.report import ALL, Accuracy, Paired, Summary
from vabs_fast.utils.filesystem import translate_write_errors

if TYPE_CHECKING:  # It imports transformers, which `vabs report` does not need.
    from vabs_fast.evaluate.performance import Measurement


def format_summaries(summaries: Sequence[Summary]) -> str:
    blocks = []
    for run in summaries:
        lines = [f"{run.name}: {run.items} items, {run.failed} failed; {run.model}"]
        width = max(map(len, run.accuracy), default=0)
        lines += [
            f"  {category:{width}}  {_format_accuracy(accuracy, run.baseline)}"
            for category, accuracy in run.accuracy.items()
        ]
        metrics = {
            "target hit {:.1%}": run.hit_rate,
            "agreement {:.2f}": run.agreement,
            "tool calls {:.2f}": run.calls,
            "views {:.1f}": run.views,
            "tiles {:.1f}": run.tiles,
            "tokens {:.0f}": run.tokens,
            "mean {:.2f} s": run.mean_seconds,
            "median {:.2f} s": run.median_seconds,
            "95th percentile {:.2f} s": run.p95_seconds,
        }
        lines.append(
            "  "
            + ", ".join(template.format(value) for template, value in metrics.items() if value is not None)
        )
        if ratio := run.time_ratio:
            lines.append(
                f"  time against {run.baseline}, on {ratio.items} shared items: "
                f"mean {ratio.mean:.2f}x, 95th percentile {ratio.p95:.2f}x"
            )
        if run.stop_reasons:
            counts = ", ".join(f"{reason} {count}" for reason, count in run.stop_reasons.items())
            lines.append(f"  stop reasons: {counts}")
        if run.confident:
            lines.append(f"  {_format_confident(run.confident)}")
        blocks.append("\n".join(lines).rstrip())
    return sanitize_text("\n\n".join(blocks))


def _format_accuracy(accuracy: Accuracy, baseline: str) -> str:
    text = (
        f"{accuracy.mean:6.1%} [{100 * accuracy.low:4.1f}, {100 * accuracy.high:5.1f}] of {accuracy.items:<4}"
    )
    if not (paired := accuracy.paired):
        return text.rstrip()
    counts = f"won {paired.wins}, lost {paired.losses} of {paired.items}"
    return f"{text} {_format_gain(paired)} on {baseline} ({counts}, p = {paired.p_value:.2g})"


def _format_gain(paired: Paired) -> str:
    return f"{100 * paired.gain:+5.1f} [{100 * paired.low:+.1f}, {100 * paired.high:+.1f}]"


def _format_confident(confident: Confident) -> str:
    text = f"confidence of {CONFIDENT} or more: {confident.share:.1%} of answers ({confident.items})"
    return text if confident.accuracy is None else f"{text}, {confident.accuracy:.1%} right"


def format_measurements(measurements: Sequence["Measurement"]) -> str:
    """Return a table with a column for each run, and then each run's model and first error."""
    columns = list(map(_format_cells, measurements))
    rows = [[label, *(column[label] for column in columns)] for label in columns[0]]
    rows = [row for row in rows if any(row[1:])]
    label_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ["  ".join([label.ljust(label_width), *map(str.rjust, cells, widths)]) for label, *cells in rows]
    run_names: dict[str, list[str]] = defaultdict(list)  # by note
    for measurement in measurements:
        summary = measurement.summary
        run_names[summary.model].append(summary.name)
        if error := next((line["error"] for line in measurement.results if line["error"]), None):
            run_names[f"first error: {error}"].append(summary.name)
    lines += ["", *(f"{', '.join(names)}: {note}" for note, names in run_names.items())]
    return sanitize_text("\n".join(map(str.rstrip, lines)))


def _format_cells(measurement: "Measurement") -> dict[str, str]:
    """Return a run's cell for each row label. A figure that does not apply is empty."""
    run, memory = measurement.summary, measurement.peak_memory
    accuracy = run.accuracy.get(ALL)
    device_bytes = memory.peak_device_bytes if memory else None
    figures = {
        f"{run.items} questions": ("{}", run.name),
        "failed": ("{}", run.failed or None),
        "median latency, s": ("{:.3f}", run.median_seconds),
        "95th percentile, s": ("{:.3f}", run.p95_seconds),
        "median first token, s": ("{:.3f}", measurement.median_first_token_seconds),
        "questions/s": ("{:.3f}", measurement.questions_per_second),
        "mean tiles": ("{:.1f}", run.tiles if memory else None),  # A server's tiling is unknown.
        "peak host memory, GB": ("{:.2f}", memory and memory.peak_host_bytes / 1e9),
        "peak GPU memory, GB": ("{:.2f}", device_bytes and device_bytes / 1e9),
        f"agreement with {run.baseline}": ("{:.1%}", measurement.baseline_agreement),
        "accuracy": ("{:.1%}", accuracy and accuracy.mean),
        "gain [95% interval]": ("{}", accuracy and accuracy.paired and _format_gain(accuracy.paired)),
    }
    return {label: "" if value is None else form.format(value) for label, (form, value) in figures.items()}


def plot_accuracy_by_latency(summaries: Sequence[Summary], path: Path) -> None:
    """Plot each run's accuracy, with its 95% interval, against its median latency."""
    require_extra("matplotlib", "eval", "plotting")
    from matplotlib.figure import Figure

    runs = [
        (run, run.accuracy[ALL], run.median_seconds)
        for run in summaries
        if run.accuracy and run.median_seconds
    ]
    if not runs:
        raise InputError("there is nothing to plot: no run has both labelled answers and timings")
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    points = []
    for _, accuracy, seconds in runs:
        error_bars = [
            [100 * max(0, accuracy.mean - accuracy.low)],
            [100 * max(0, accuracy.high - accuracy.mean)],
        ]
        points.append(axes.errorbar(seconds, 100 * accuracy.mean, error_bars, fmt="o", capsize=4))
    axes.legend(points, [run.name.replace("$", r"\$") for run, _, _ in runs], loc="best")
    axes.set(xlabel="Median seconds a question", ylabel="Accuracy, % (95% interval)", ylim=(0, 102))
    axes.set_xlim(0, 1.1 * max(seconds for _, _, seconds in runs))
    axes.grid(alpha=0.3)
    with translate_write_errors(path):
        figure.savefig(path, dpi=150)


def plot_reliability(bins: Sequence[Bin], path: Path) -> None:
    """Plot accuracy against confidence. A bin below the diagonal was overconfident."""
    require_extra("matplotlib", "eval", "plotting")
    from matplotlib.figure import Figure

    if not bins:
        raise InputError("there is nothing to plot: no run but direct has labelled answers with a confidence")
    figure = Figure(figsize=(5, 5), layout="constrained")
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], "--", color="grey")
    for bin_ in bins:
        error_bars = [[max(0, bin_.accuracy - bin_.low)], [max(0, bin_.high - bin_.accuracy)]]
        axes.errorbar(bin_.confidence, bin_.accuracy, error_bars, fmt="o", color="C0", capsize=4)
        point = (bin_.confidence, bin_.accuracy)
        axes.annotate(str(bin_.items), point, xytext=(6, -3), textcoords="offset points")
    axes.set(
        xlabel="Mean confidence", ylabel="Accuracy (95% interval)", xlim=(-0.03, 1.1), ylim=(-0.03, 1.03)
    )
    axes.set_title(f"{sum(bin_.items for bin_ in bins)} answers; each point shows its count")
    axes.grid(alpha=0.3)
    with translate_write_errors(path):
        figure.savefig(path, dpi=150)
