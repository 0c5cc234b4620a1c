"""Verification tuning, the V-ABS paper's Eq. 10, and how well a model verifies."""

import functools
import gc
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from vabs_fast.backends.base import Backend, Generation, Prompt, require_finite
from vabs_fast.config import Config
from vabs_fast.engine.chat_template import get_spelling_token_ids, opens_think_block
from vabs_fast.errors import InputError
from vabs_fast.ops import fuse_scores
from vabs_fast.parsing.question import LETTERS
from vabs_fast.reasoner import load
from vabs_fast.scoring.prompts import get_scoring_rule
from vabs_fast.train.run import Recipe, Run
from vabs_fast.train.sft import supervise
from vabs_fast.train.student import Student, TrainingRow
from vabs_fast.train.verify_set import HELD_OUT, TRAIN, Example, read_verify_set
from vabs_fast.utils.cancellation import ProgressCallback, ignore_progress

ALL = "all"


class Skill(NamedTuple):
    samples: int
    accuracy: float
    entropy: float | None  # This is the entropy of the thinker's prior, in bits.


def train_verify(
    directory: Path, out: Path, recipe: Recipe, progress: ProgressCallback = ignore_progress
) -> list[dict[str, Any]]:
    """Trains, and returns the held-out skill of each kind before and after. Other ranks return nothing."""
    if not (directory / TRAIN).is_file():
        raise InputError(f"{directory} has no {TRAIN}: make a set with `vabs data verify`")
    examples, held_out = read_verify_set(directory / TRAIN), read_verify_set(directory / HELD_OUT)
    run = Run(out, recipe, [directory / TRAIN], method="verify")
    if not run.is_finished:
        run.check_media((example.image for example in held_out), progress)
        supervise(run, examples, tokenize_example, progress)
    if not run.is_main:
        return []
    skills = []
    for stage, model in (("Checking the model before", recipe.model), ("Checking the model after", out)):
        gc.collect()  # Reference cycles hold the last model.
        backend = load(model, device=recipe.device, dtype=recipe.dtype).backend
        skills.append(assess(backend, held_out, functools.partial(progress, stage)))
        del backend
    changes = [
        {
            "kind": kind,
            "samples": before.samples,
            "accuracy": [before.accuracy, after.accuracy],
            "entropy": None if before.entropy is None else [before.entropy, after.entropy],
        }
        for (kind, before), after in zip(skills[0].items(), skills[1].values(), strict=True)
    ]
    run.writer.write_records("skills.jsonl", changes)
    return changes


def tokenize_example(student: Student, example: Example) -> TrainingRow:
    said = Generation(f"{example.reply} {example.label}".strip())
    row = student.tokenize_row(Prompt([*example.prompt().messages, said.to_message()]))
    ids = row.ids[:-1]  # The end of the turn is not learnt.
    if opens_think_block(student.chat.opening):
        raise InputError(f"{student.name} thinks before it answers: tune its Instruct release")
    if ids[-1] not in get_spelling_token_ids(student.processor.tokenizer, [example.label]):
        raise InputError(f"the label {example.label!r} is not a single token for {student.name}")
    return replace(
        row, atoms=row.atoms[:-1], keys=row.keys[:-1], ids=ids, loss_mask=[False] * (len(ids) - 1) + [True]
    )


def assess(
    backend: Backend, examples: Sequence[Example], report: Callable[[int, int], None] = lambda *_: None
) -> dict[str, Skill]:
    """Returns the skill at each kind of example, scored just as a search would score it."""
    config, right, entropies = Config(), defaultdict[str, list[float]](list), defaultdict(list)
    rule, kinds = get_scoring_rule(config), [(k, list(g)) for k, g in groupby(examples, lambda e: e.kind)]
    for number, (kind, group) in enumerate(kinds):
        report(number, len(kinds))
        for example in group:
            prompt = example.prompt()
            if example.label in ("Yes", "No"):
                asked = [Prompt((prompt.parts[0], text), prompt.reply_prefix) for text in example.actions]
                scores = backend.score([prompt, *asked], rule)
                require_finite(scores.tolist())
                answer = "Yes" if scores[0] > 0 else "No"
                if asked:
                    fused = fuse_scores(scores[1:], None, [len(asked)], temperature=config.temperature)
                    entropies[kind].append(float(fused.entropy[0]))
            else:
                (odds,) = backend.score_choices([prompt], LETTERS[:4])
                answer = LETTERS[odds.index(max(odds))]
            right[kind].append(answer == example.label)
    right[ALL], entropies[ALL] = ([x for xs in table.values() for x in xs] for table in (right, entropies))
    return {
        kind: Skill(len(marks), fmean(marks), fmean(entropies[kind]) if entropies[kind] else None)
        for kind, marks in right.items()
    }
