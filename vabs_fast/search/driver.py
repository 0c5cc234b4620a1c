"""Runs searches concurrently, with all the questions of a round in one call to the model."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import count, islice

import torch
from torch import Tensor

from vabs_fast.backends.base import Backend, Prompt
from vabs_fast.config import Config
from vabs_fast.scoring.prompts import get_scoring_rule
from vabs_fast.search.beam import Level, beam_search, get_search_depth
from vabs_fast.search.mcts import tree_search
from vabs_fast.search.node import Node
from vabs_fast.search.policies import select_policy
from vabs_fast.search.task import DeviceQuestions, Guide, Questions, SearchCoroutine, Task
from vabs_fast.search.trace import read_trace
from vabs_fast.utils.cancellation import ProgressCallback


def run_searches(
    tasks: Mapping[str, Task],
    backend: Backend,
    config: Config,
    progress: ProgressCallback,
    guide: Guide = "search",
    on_level: Callable[[list[Node]], None] | None = None,
) -> dict[str, list[Level]]:
    """Return each task's levels. `on_level` gets each finished level's nodes, which costs a host sync."""
    strategy: Callable[[Task, Config, list[Level]], SearchCoroutine[None]]
    if config.strategy == "mcts":
        strategy, rounds = tree_search, config.rollouts
    else:
        policy = select_policy(config, guide)
        strategy, rounds = partial(beam_search, policy=policy), policy.rounds_per_level
    rounds *= max(get_search_depth(task, config) for task in tasks.values())
    levels: dict[str, list[Level]] = {name: [] for name in tasks}
    searches = {name: strategy(task, config, levels[name]) for name, task in tasks.items()}
    responses: dict[str, Sequence[Tensor] | None] = dict.fromkeys(tasks)
    for done in count():
        pending: dict[str, Sequence[Questions]] = {}
        for name, response in responses.items():
            level_count = len(levels[name])
            with suppress(StopIteration):
                pending[name] = next(searches[name]) if response is None else searches[name].send(response)
            if on_level and len(levels[name]) > level_count:
                on_level([node for node in read_trace(name, levels[name]) if node.depth > level_count])
        if not pending:
            break
        progress("Searching", done, max(rounds, done + 1))
        all_batches = [batch for batches in pending.values() for batch in batches]
        scores = iter(score_batches(all_batches, backend, config))
        responses = {name: [next(scores) for _ in batches] for name, batches in pending.items()}
    return levels


def score_batches(batches: Sequence[Questions], backend: Backend, config: Config) -> Sequence[Tensor]:
    """Return each batch's evidence, from one call to the model. A tensor is already evidence."""
    # This is the level's only host sync. It is needed because the caches are looked up on the host.
    on_device = [batch.states for batch in batches if isinstance(batch, DeviceQuestions)]
    states = iter(torch.cat(on_device).tolist() if on_device else ())
    pending: list[Sequence[Prompt]] = []
    for batch in batches:
        if isinstance(batch, DeviceQuestions):
            pending.append(batch.prompts(list(islice(states, len(batch.states)))))
        elif not isinstance(batch, Tensor):
            pending.append(batch)
    evidence = backend.score([prompt for prompts in pending for prompt in prompts], get_scoring_rule(config))
    device = on_device[0].device if on_device else "cpu"
    scores = iter(evidence.to(device).split([len(prompts) for prompts in pending]))
    return [batch if isinstance(batch, Tensor) else next(scores) for batch in batches]
