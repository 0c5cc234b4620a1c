"""AT-GRPO on TRL. Rollouts come from the agent's own loop, on the fast engine."""

import gc
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from trl import GRPOConfig, GRPOTrainer

from vabs_fast.agent.episode import AgentInput, Episode
from vabs_fast.agent.loop import run_episodes
from vabs_fast.backends.base import Backend
from vabs_fast.config import Config
from vabs_fast.errors import InputError
from vabs_fast.evaluate.item import Item
from vabs_fast.evaluate.marking import grade_order
from vabs_fast.evaluate.readers.custom import read_custom
from vabs_fast.media import read_media
from vabs_fast.parsing.question import Question, match_option
from vabs_fast.train.rewards import CALL_COST, TOOL_WEIGHT, Reward
from vabs_fast.train.run import Recipe, Run
from vabs_fast.train.student import Student, TrainingRow
from vabs_fast.utils.cancellation import ProgressCallback, ignore_progress


def train_grpo(
    file: Path,
    out: Path,
    recipe: Recipe,
    config: Config | None = None,
    rollouts: int = 8,
    tool_weight: float = TOOL_WEIGHT,
    scale_rewards: str = "group",
    cache_bytes: int | None = None,
    progress: ProgressCallback = ignore_progress,
    call_cost: float = CALL_COST,
) -> None:
    """`config` has the agent's limits. A `tool_weight` of 0 is plain GRPO.

    `call_cost` is taken off each item's benefit. At 0, the tool reward is the paper's.
    """
    config = config or Config()
    if config.min_calls or config.seed:
        raise InputError("min_calls does not apply to training, and its seed is --seed")
    # Sampling must be the model's own, or the gradient would be of another policy.
    config = replace(config, constrain=False, sampling=config.sampling or 1.0)
    items = _validate_items(list(read_custom(file)), file, tool_weight)
    if scale_rewards not in ("none", "group"):
        raise InputError(f"scale_rewards must be none or group, not {scale_rewards!r}")
    limits = {k: v for k, v in asdict(config).items() if v != getattr(Config, k)}
    settings = {"tool_weight": tool_weight, "scale_rewards": scale_rewards, "call_cost": call_cost}
    run = Run(out, recipe, [file], method="grpo", config=repr(limits), rollouts=rollouts, **settings)
    items = [
        item if item.benefit is None else replace(item, benefit=item.benefit - call_cost) for item in items
    ]
    if recipe.batch % (groups := run.processes * rollouts):
        raise InputError(f"--batch must be a multiple of {groups}, for whole groups of {rollouts} rollouts")
    if run.is_finished:
        return
    run.check_media([path for item in items for path in item.files], progress)
    student, arguments = run.start(
        GRPOConfig,
        num_generations=rollouts,
        # Generate only what whole groups need. The trainer shuffles it, and mixed rows share fewer prefixes.
        steps_per_generation=math.lcm(rollouts, run.micro_batch) // run.micro_batch,
        temperature=config.sampling,
        scale_rewards=scale_rewards,
        loss_type="grpo",
        beta=0.0,
        epsilon=0.2,
        log_multimodal=False,  # Logging would send every image to every process.
    )
    run.train(AgentTrainer(student, arguments, items, config, tool_weight, cache_bytes), progress)


def _validate_items(items: list[Item], file: Path, tool_weight: float) -> list[Item]:
    for item in items:
        if not item.expected:
            raise InputError(f"{file}: item {item.id!r} has no answer to reward")
    if not items:
        raise InputError(f"{file} has no items")
    if tool_weight and all(item.benefit is None for item in items):
        raise InputError(f"{file} has no benefit scores: run `vabs data benefit`, or give --tool-weight 0")
    return items


class AgentTrainer(GRPOTrainer):
    """TRL's rollout hook drops the images that tools return, so each row carries its own to the loss."""

    def __init__(
        self,
        student: Student,
        arguments: Any,
        items: Sequence[Item],
        config: Config,
        tool_weight: float,
        cache_bytes: int | None,
    ) -> None:
        self._student, self._items, self._config, self._tool_weight = student, items, config, tool_weight
        self._cache_bytes, self._loaded_at = cache_bytes, -1
        self._backend: Backend | None = None
        # A set too small to fill one generation would give no step at all.
        prompts = [str(n % len(items)) for n in range(max(len(items), arguments.generation_batch_size))]
        super().__init__(
            student.model,
            reward_funcs=list(map(_create_reward_function, Reward._fields)),
            args=arguments,
            train_dataset=Dataset.from_dict({"prompt": prompts}),
            processing_class=student.processor,
            rollout_func=lambda prompts, _: self._roll_out(prompts),
        )
        stage = getattr(self.accelerator.state.deepspeed_plugin, "zero_stage", 0)
        if self.is_fsdp_enabled or stage == 3:
            raise InputError("rollouts need whole weights in each process: use DDP or ZeRO stage 2")

    def _roll_out(self, prompts: list[str]) -> dict[str, Any]:
        if self._backend is None or self._loaded_at != self.state.global_step:
            self._backend = None
            gc.collect()  # Reference cycles hold the last step's copy of the model.
            self._backend, self._loaded_at = (
                self._student.create_backend(self._cache_bytes),
                self.state.global_step,
            )
        backend, config = self._backend, self._config
        items, episodes = [self._items[int(prompt)] for prompt in prompts], []
        seeds = random.Random(f"{self.args.seed}/{self._step}/{self.accelerator.process_index}")
        with torch.inference_mode(), torch.autocast(backend.device.type, enabled=False):
            for item, group in groupby(items):
                given = AgentInput.of(read_media(item.load_media()), config, backend)
                episodes += [Episode(given, Question(item.question, item.orders[0]), config) for _ in group]
            run_episodes(episodes, backend, replace(config, seed=seeds.getrandbits(32)))
        rows = [self._student.tokenize_row(episode.prompt) for episode in episodes]
        for episode in episodes:
            self._log_metric("calls", episode.calls)
        return {
            "prompt_ids": [row.ids[: row.prompt_length] for row in rows],
            "completion_ids": [row.ids[row.prompt_length :] for row in rows],
            "env_mask": [list(map(int, row.loss_mask[row.prompt_length :])) for row in rows],
            "logprobs": None,
            "row": rows,
            "reward": list(map(self._reward, items, episodes)),
        }

    def _reward(self, item: Item, episode: Episode) -> Reward:
        answer = episode.answer
        if "<answer>" not in episode.turns[-1].text:
            # A model that writes no tags at all puts its answer in a paragraph after its thought.
            answer = answer.rpartition("\n\n")[2]
        correctness = grade_order(item, 0, answer, match_option(answer, item.orders[0]))
        turns, limit = [turn.text for turn in episode.turns], self._config.max_calls
        return Reward.of(
            turns, correctness, item.benefit or 0, limit, episode.failed_calls, self._tool_weight
        )

    def _generate(self, prompts: list[str]) -> tuple[Any, ...]:
        *rest, extras, _ = super()._generate(prompts)
        return *rest, extras, extras.pop("row")

    def _get_per_token_logps_and_entropies(
        self, model: Any, input_ids: Tensor, attention_mask: Tensor, logits_to_keep: int, **given: Any
    ) -> tuple[Tensor, Tensor, None]:
        rows: list[TrainingRow] = given["images"]
        with self.accelerator.autocast():
            outputs = model(**self._student.collate_rows(rows), fused_lm_head=True)
        masks = [
            (row.loss_mask[row.prompt_length :] + [False] * logits_to_keep)[:logits_to_keep] for row in rows
        ]
        learnt = torch.tensor(masks, device=input_ids.device)
        zeros = outputs.log_probs.new_zeros(learnt.shape)
        return (
            zeros.masked_scatter(learnt, outputs.log_probs),
            zeros.masked_scatter(learnt, outputs.entropy),
            None,
        )


def _create_reward_function(name: str) -> Callable[..., list[float]]:
    """TRL logs each reward function under its name."""

    def part(reward: list[Reward], **_: Any) -> list[float]:
        return [getattr(each, name) for each in reward]

    part.__name__ = name
    return part
