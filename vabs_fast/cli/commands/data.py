"""`vabs data`."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from vabs_fast.cli.options import (
    ItemCount,
    ItemLimit,
    ModelOptions,
    OutputDirectory,
    RetryFailedFlag,
    SearchOptions,
    Seed,
    WorkerCount,
    expand_option_groups,
)
from vabs_fast.errors import InputError

if TYPE_CHECKING:
    from vabs_fast.evaluate.worker import Method

app = Typer(help="Build training sets.")


@dataclass(frozen=True)
class ItemOptions:
    """The options that select the questions and control their evaluation."""

    benchmark: Annotated[str, Argument(help="As for `vabs eval`: custom, needles, events, vstar or hrbench.")]
    path: Annotated[str, Argument(help="Its file or directory.")]
    limit: ItemLimit = None
    split: Annotated[
        str | None, Option(help="hrbench: 4k or 8k. Generated items: tune (default) or report.")
    ] = None
    seed: Seed = 0
    count: ItemCount = 100
    retry_failed: RetryFailedFlag = False
    workers: WorkerCount = None

    def build_dataset[T](
        self, build: Callable[..., T], method: "Method", output_directory: Path, run_count: int
    ) -> T:
        """Call `build` with the selected items, and with a function that evaluates them."""
        from vabs_fast.cli import terminal
        from vabs_fast.evaluate.readers import GENERATED_QUESTIONS, PUZZLE_BENCHMARKS, open_benchmark
        from vabs_fast.evaluate.runner import evaluate

        if self.benchmark in PUZZLE_BENCHMARKS:
            raise InputError(f"{self.benchmark} are puzzles, and the agent needs questions")
        # Training items must be disjoint from the split on which results are reported.
        split = self.split or ("tune" if self.benchmark in GENERATED_QUESTIONS else None)
        items = open_benchmark(self.benchmark, self.path, split=split, seed=self.seed, count=self.count)
        with terminal.show_progress() as progress:
            evaluate_items = partial(
                evaluate,
                given_targets=self.benchmark == "custom",
                limit=self.limit,
                retry_failed=self.retry_failed,
                workers=self.workers,
                progress=progress,
            )
            return build(items, method, output_directory, run_count, evaluate_items)


@app.command("verify")
def build_verification_set(
    photos: Annotated[
        Path, Argument(help="A directory of photos, with COCO's instances*.json if they have boxes.")
    ],
    output_directory: Annotated[Path, Option("--out", help="A new directory.")],
    count: Annotated[int, Option(min=1, max=10_000_000, help="Samples to train on.")] = 81_040,
    held_out: Annotated[int | None, Option(min=1, help="Default: a tenth of --count, up to 2,000.")] = None,
    mix: Annotated[
        list[str] | None,
        Option(metavar="KIND=SHARE", help="As in crop=2; repeat for each. Default: the paper's."),
    ] = None,
    seed: Seed = 0,
) -> None:
    """Generate Yes/No questions that train a model to score V-ABS's actions and views."""
    from vabs_fast.cli import terminal
    from vabs_fast.train.verify_set import MIX, make_verify_set

    try:
        weights = {kind: float(weight) for kind, _, weight in (each.partition("=") for each in mix or ())}
    except ValueError:
        raise InputError("--mix is a kind and its share, as crop=2") from None
    with terminal.show_progress() as progress:
        counts = make_verify_set(photos, output_directory, count, held_out, weights or MIX, seed, progress)
    for name, sample_count in counts.items():
        print(f"{output_directory / name}: {sample_count} samples")


@app.command("benefit")
@expand_option_groups
def score_tool_benefit(
    *,
    items: ItemOptions,
    output_directory: OutputDirectory,
    runs: Annotated[int, Option(min=1, max=256, help="Episodes with tools, and as many without.")] = 8,
    model: ModelOptions,
    search: SearchOptions,
) -> None:
    """Score how much tools help on each item, for AT-GRPO."""
    from vabs_fast.evaluate.worker import Method
    from vabs_fast.train.benefit import SCORED, score_benefit

    method = Method(**asdict(model), mode="agent", config=search.config())
    scores, failed_count = items.build_dataset(score_benefit, method, output_directory, runs)
    positive_count, negative_count = sum(score > 0 for score in scores), sum(score < 0 for score in scores)
    print(
        f"{output_directory / SCORED}: {len(scores)} items; "
        f"tools help on {positive_count} and hurt on {negative_count}; {failed_count} failed"
    )


@app.command("trajectories")
@expand_option_groups
def distil_trajectories(
    *,
    items: ItemOptions,
    output_directory: OutputDirectory,
    teacher: Annotated[
        str, Option(help="auto or search for the crops that they verify, agent, or direct for no tools.")
    ] = "auto",
    runs: Annotated[int, Option(min=1, max=256, help="The agent's episodes for each item.")] = 1,
    framings: Annotated[
        int, Option(min=0, max=256, help="Repeat each first call on this many random crops of its image.")
    ] = 0,
    model: ModelOptions,
    search: SearchOptions,
) -> None:
    """Distil a teacher's correct answers into agent conversations, for the cold start."""
    from vabs_fast.evaluate.worker import Method
    from vabs_fast.train.trajectories import CONVERSATIONS, distil

    method = Method(**asdict(model), mode=teacher, config=search.config())
    conversation_count, item_count, failed_count = items.build_dataset(
        partial(distil, framings=framings), method, output_directory, runs
    )
    print(
        f"{output_directory / CONVERSATIONS}: {conversation_count} conversations from {item_count} items; "
        f"{failed_count} failed"
    )
