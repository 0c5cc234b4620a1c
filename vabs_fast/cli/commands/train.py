"""`vabs train`."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, Typer

from vabs_fast.cli.options import (
    CacheBytes,
    Device,
    Dtype,
    JsonFlag,
    ModelName,
    OutputDirectory,
    Overrides,
    Preset,
    SearchOptions,
    Seed,
    expand_option_groups,
)
from vabs_fast.errors import require_extra, sanitize_text
from vabs_fast.train.rewards import CALL_COST, TOOL_WEIGHT

if TYPE_CHECKING:
    from vabs_fast.train.run import Recipe

app = Typer(help="Fine-tune a model.")

MicroBatch = Annotated[int, Option(min=1, help="The maximum rows in one forward pass.")]
_LORA_LEARNING_RATE_FACTOR = 20  # An adapter starts from zero, so it needs larger steps than full weights.


@dataclass(frozen=True)
class RecipeOptions:
    """The options that every training method takes."""

    model: ModelName = None
    lora_rank: Annotated[int, Option(min=0, max=1024, help="0 trains the whole language model.")] = 16
    learning_rate: Annotated[
        float | None, Option(min=1e-12, max=1, help="Default: 1e-5, or 1e-6 for GRPO; 20x with LoRA.")
    ] = None
    steps: Annotated[int | None, Option(min=1, help="Default: derived from --epochs.")] = None
    epochs: Annotated[float, Option(min=0.001, help="Passes over the data.")] = 1
    batch: Annotated[int, Option(min=1, help="Rows in a step, over all processes.")] = 16
    save_every: Annotated[int, Option(min=1, help="Steps between checkpoints.")] = 50
    seed: Seed = 0
    device: Device = None
    dtype: Dtype = None

    def build_recipe(self, paper_learning_rate: float, **other_fields: Any) -> "Recipe":
        for module, package in {"trl": "'trl==1.21.*'", "peft": "", "matplotlib": ""}.items():
            require_extra(module, "train", "training", package)
        from vabs_fast.train.run import Recipe

        default_rate = paper_learning_rate * (_LORA_LEARNING_RATE_FACTOR if self.lora_rank else 1)
        return Recipe(
            **asdict(replace(self, learning_rate=self.learning_rate or default_rate)), **other_fields
        )


@app.command("verify")
@expand_option_groups
def run_verification_tuning(
    *,
    directory: Annotated[Path, Argument(help="A data set from `vabs data verify`.")],
    output_directory: OutputDirectory,
    options: RecipeOptions,
    micro_batch: MicroBatch = 4,
    as_json: JsonFlag = False,
) -> None:
    """Train a model to score V-ABS's actions and views, and evaluate it on the held-out samples."""
    recipe = options.build_recipe(1e-5, micro_batch=micro_batch)
    from vabs_fast.cli import terminal
    from vabs_fast.train.verify import train_verify

    with terminal.show_progress() as progress:
        changes = train_verify(directory, output_directory, recipe, progress)
    if changes:
        print(json.dumps(changes) if as_json else _format_changes(changes))


def _format_changes(changes: list[dict[str, Any]]) -> str:
    lines = [f"{'held out':12}{'samples':>8}   {'accuracy':18}prior's entropy, bits"]
    for change in changes:
        accuracy = "{:6.1%} to {:6.1%}".format(*change["accuracy"])
        entropy = "{:.2f} to {:.2f}".format(*change["entropy"]) if change["entropy"] else ""
        lines.append(f"{change['kind']:12}{change['samples']:8}   {accuracy:18}{entropy}".rstrip())
    return sanitize_text("\n".join(lines))


@app.command("sft")
@expand_option_groups
def run_sft(
    *,
    files: Annotated[list[Path], Argument(help="ShareGPT conversations, as from `vabs data trajectories`.")],
    output_directory: OutputDirectory,
    options: RecipeOptions,
    micro_batch: MicroBatch = 4,
) -> None:
    """The agent's cold start: train a model on the output format and the tools."""
    recipe = options.build_recipe(1e-5, micro_batch=micro_batch)
    from vabs_fast.cli import terminal
    from vabs_fast.train.sft import train_sft

    with terminal.show_progress() as progress:
        train_sft(files, output_directory, recipe, progress)
    print(f"The model is in {output_directory}")


@app.command("grpo")
@expand_option_groups
def run_grpo(
    *,
    file: Annotated[Path, Argument(help="Questions with answers and scores, as from `vabs data benefit`.")],
    output_directory: OutputDirectory,
    tool_weight: Annotated[
        float, Option(min=0, help="The tool reward's weight. 0 is plain GRPO.")
    ] = TOOL_WEIGHT,
    call_cost: Annotated[
        float, Option(min=0, max=1, help="The benefit below which calls are penalized. The paper's is 0.")
    ] = CALL_COST,
    rollouts: Annotated[int, Option(min=2, max=256, help="Episodes that are compared on an item.")] = 8,
    scale_rewards: Annotated[
        str, Option(help="group divides advantages by their standard deviation, and none does not.")
    ] = "group",
    preset: Preset = "default",
    overrides: Overrides = None,
    options: RecipeOptions,
    micro_batch: MicroBatch = 8,
    cache_bytes: CacheBytes = None,
) -> None:
    """AT-GRPO: reward correct answers, and tool calls only where they help."""
    recipe = options.build_recipe(1e-6, micro_batch=micro_batch, schedule="constant_with_warmup")
    config = SearchOptions(preset=preset, setting=overrides).config()
    from vabs_fast.cli import terminal
    from vabs_fast.train.grpo import train_grpo

    with terminal.show_progress() as progress:
        train_grpo(
            file,
            output_directory,
            recipe,
            config,
            rollouts,
            tool_weight,
            scale_rewards,
            cache_bytes,
            progress,
            call_cost,
        )
    print(f"The model is in {output_directory}")
