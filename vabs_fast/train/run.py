"""One training run in its directory: its settings, checkpoints, log and curves, and the model at the end."""

import hashlib
import json
import math
import os
import shutil
import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from vabs_fast.errors import InputError, ModelError
from vabs_fast.evaluate.records import locate_errors
from vabs_fast.media import read_media
from vabs_fast.models.memory import is_out_of_memory
from vabs_fast.ops.precision import Precision
from vabs_fast.train.curves import plot_curves, select_metrics
from vabs_fast.train.sets import SetWriter, read_records
from vabs_fast.train.student import Student
from vabs_fast.utils.cancellation import ProgressCallback

_SETTINGS, _LOG = "settings.json", "log.jsonl"


@dataclass(frozen=True, kw_only=True)
class Recipe:
    model: str | None = None
    lora_rank: int = 16  # At 0, the whole language model is trained.
    learning_rate: float
    schedule: Literal["cosine", "constant_with_warmup"] = "cosine"
    steps: int | None = None  # With none given, there are as many as the epochs take.
    epochs: float = 1
    batch: int = 16  # This counts the rows in a step, over all processes.
    micro_batch: int = 4  # This counts the rows in a forward pass.
    save_every: int = 50
    seed: int = 0
    device: str | None = None
    dtype: str | None = None


class Run:
    def __init__(self, out: Path, recipe: Recipe, data: Sequence[Path], **settings: Any) -> None:
        """Refuses a directory that another run has used. Nothing is written until `train`."""
        self.out, self.recipe = out, recipe
        self._device = Precision.choose(recipe.device, recipe.dtype).device
        self.processes = int(os.environ.get("WORLD_SIZE", 1))
        self.is_main = int(os.environ.get("RANK", 0)) == 0
        if recipe.batch % self.processes:
            raise InputError(f"a batch of {recipe.batch} cannot be shared among {self.processes} processes")
        self.micro_batch = math.gcd(recipe.batch // self.processes, recipe.micro_batch)
        fixed = {k: v for k, v in asdict(recipe).items() if k not in ("save_every", "device", "micro_batch")}
        self._settings = {
            **fixed,
            **settings,
            "processes": self.processes,
            "data": list(map(_compute_digest, data)),
        }
        self.writer = SetWriter(out, _SETTINGS)
        if self.is_finished or self._find_last_checkpoint():
            ((_, recorded),) = read_records(out / _SETTINGS)
            if changed := [name for name, value in self._settings.items() if recorded.get(name) != value]:
                raise InputError(f"{out} was trained with other {', '.join(changed)}: use another --out")

    @property
    def is_finished(self) -> bool:
        return (self.out / _LOG).exists()

    def check[T](
        self, read: Callable[[T], object], inputs: Collection[T], progress: ProgressCallback
    ) -> None:
        """Reads every input now, since a bad one would end the run, and every attempt to resume it."""
        if not self._find_last_checkpoint():
            for number, each in enumerate(inputs):
                if number % 1000 == 0 and self.is_main:
                    progress("Checking the data", number, len(inputs))
                read(each)

    def check_media(self, paths: Iterable[Path], progress: ProgressCallback) -> None:
        self.check(read_media, dict.fromkeys(paths), progress)

    def start(self, kind: type, **own: Any) -> tuple[Student, Any]:
        """Loads the model, and returns it with the trainer's arguments, whose class is `kind`."""
        from huggingface_hub import constants
        from transformers import set_seed

        constants.HF_HUB_DISABLE_TELEMETRY = True  # TRL's trainers would report the model and the hardware.
        recipe, on_cpu = self.recipe, self._device.type == "cpu"
        warnings.filterwarnings("ignore", "You are using `rollout_func`")
        abilities = torch.cpu.get_capabilities()
        has_bf16 = abilities.get("avx512_bf16") if on_cpu else torch.cuda.is_bf16_supported(False)
        arguments = kind(
            output_dir=str(self.out),
            learning_rate=recipe.learning_rate,
            lr_scheduler_type=recipe.schedule,
            max_steps=recipe.steps or -1,
            num_train_epochs=recipe.epochs,
            per_device_train_batch_size=self.micro_batch,
            gradient_accumulation_steps=recipe.batch // (self.micro_batch * self.processes),
            activation_checkpointing=not on_cpu,
            bf16=bool(has_bf16) and recipe.dtype != "float32",
            use_cpu=on_cpu,
            seed=recipe.seed,
            save_steps=recipe.save_every,
            save_total_limit=2,  # A run may be killed while it writes the newest.
            logging_steps=1,
            logging_nan_inf_filter=False,
            report_to="none",
            disable_tqdm=True,
            remove_unused_columns=False,
            dataloader_pin_memory=False,
            ddp_find_unused_parameters=False,
            **own,
        )
        arguments._n_gpu = min(1, arguments.n_gpu)  # DataParallel cannot split a tree of rows.
        set_seed(recipe.seed)
        device = arguments.device if self.processes > 1 and not on_cpu else self._device
        if device.type != "cpu" and device != arguments.device:
            raise InputError(
                f"to train on {device}, choose it with CUDA_VISIBLE_DEVICES and not with --device"
            )
        return Student(recipe.model, Precision.choose(device, recipe.dtype), recipe.lora_rank), arguments

    def train(self, trainer: Any, progress: ProgressCallback) -> None:
        from transformers import PrinterCallback, TrainerCallback

        is_main, curves = self.is_main, self.out / "curves.png"

        class Watcher(TrainerCallback):
            def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
                figures = {
                    name: logs[name] for name in select_metrics(logs) if name in ("loss", "reward", "calls")
                }
                if not all(map(math.isfinite, [*figures.values(), logs.get("grad_norm", 0)])):
                    raise ModelError(f"the loss is NaN at step {state.global_step}: lower --learning-rate")
                if figures and is_main:
                    text = ", ".join(f"{name} {value:.3f}" for name, value in figures.items())
                    progress(f"Training ({text})", state.global_step - 1, state.max_steps)

            def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
                if is_main:
                    plot_curves(_steps(state), curves)

        # The warm-up is rounded down, since its first step learns nothing.
        rows = len(trainer.train_dataset) * getattr(trainer.args, "num_generations", 1)
        steps = self.recipe.steps or int(self.recipe.epochs * rows / self.recipe.batch)
        trainer.args.warmup_steps = 3 * steps // 100
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(Watcher())
        trainer.accelerator.wait_for_everyone()  # Every process must check the directory before it changes.
        if is_main:
            self.writer.write_records(_SETTINGS, [self._settings])
        try:
            trainer.train(resume_from_checkpoint=self._find_last_checkpoint())
        except Exception as error:
            if is_out_of_memory(error):
                raise ModelError("out of memory: run again with a lower --micro-batch") from error
            raise
        trainer.save_model()
        if is_main:
            self.writer.write_records(_LOG, _steps(trainer.state))
            for checkpoint in self.out.glob("checkpoint-[0-9]*"):
                shutil.rmtree(checkpoint)

    def _find_last_checkpoint(self) -> str | None:
        """The state is written last, so a checkpoint that has all of it is whole."""
        whole = {}
        for path in self.out.glob("checkpoint-*/trainer_state.json"):
            try:
                state = json.loads(path.read_bytes())
            except ValueError:
                continue
            if state["global_step"] < state["max_steps"]:  # From the last step, it would take one more.
                whole[state["global_step"]] = str(path.parent)
        return whole[max(whole)] if whole else None


def _steps(state: Any) -> list[dict[str, Any]]:
    return [line for line in state.log_history if "loss" in line]


def _compute_digest(path: Path) -> str:
    with locate_errors(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
