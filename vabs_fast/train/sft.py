"""Supervised tuning on TRL: the agent's cold start, and what verification tuning runs on."""

from collections.abc import Callable, Sequence
from pathlib import Path

from vabs_fast.evaluate.records import locate_errors
from vabs_fast.train.conversations import Conversation, read_conversations
from vabs_fast.train.run import Recipe, Run
from vabs_fast.train.student import Student, TrainingRow
from vabs_fast.utils.cancellation import ProgressCallback, ignore_progress


def supervise[T](
    run: Run, examples: Sequence[T], row: Callable[[Student, T], TrainingRow], progress: ProgressCallback
) -> None:
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    student, arguments = run.start(SFTConfig, dataset_kwargs={"skip_prepare_dataset": True}, max_length=None)
    run.check(lambda example: row(student, example), examples, progress)
    trainer = SFTTrainer(
        student.model,
        arguments,
        data_collator=lambda batch: student.collate_rows([row(student, examples[x["index"]]) for x in batch]),
        train_dataset=Dataset.from_dict({"index": range(len(examples))}),
        processing_class=student.processor,
    )
    run.train(trainer, progress)


def train_sft(
    files: Sequence[Path], out: Path, recipe: Recipe, progress: ProgressCallback = ignore_progress
) -> None:
    """Trains on ShareGPT conversations. Only the model's own turns are learnt."""
    conversations = [each for file in files for each in read_conversations(file)]
    run = Run(out, recipe, files, method="sft")
    if not run.is_finished:
        supervise(run, conversations, _tokenize_conversation, progress)


def _tokenize_conversation(student: Student, conversation: Conversation) -> TrainingRow:
    with locate_errors(conversation.location):
        return student.tokenize_row(conversation.prompt(student))
