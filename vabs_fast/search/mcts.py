"""The paper's tree-search baseline: Monte Carlo tree search that trusts the thinker and never observes."""

import math
from dataclasses import dataclass, field
from itertools import pairwise

import torch
from torch import Tensor

from vabs_fast.backends.base import require_finite
from vabs_fast.config import Config
from vabs_fast.search.beam import Level, get_search_depth
from vabs_fast.search.policies import LevelEvidence, fuse_level
from vabs_fast.search.task import SearchCoroutine, Task

_EXPLORATION = 1.5


@dataclass(eq=False)
class _TreeNode:
    state: Tensor
    prior: float = 1.0
    visit_count: int = 0
    total_reward: float = 0.0
    level: Level | None = None  # set once the thinker has scored this node's actions
    children: list["_TreeNode"] = field(default_factory=list)

    def compute_puct_score(self, child: "_TreeNode") -> float:
        """An unvisited child is assumed to have its parent's mean reward."""
        visited = child if child.visit_count else self
        mean = visited.total_reward / max(1, visited.visit_count)
        return mean + _EXPLORATION * child.prior * math.sqrt(self.visit_count + 1) / (1 + child.visit_count)


def tree_search(task: Task, config: Config, levels: list[Level]) -> SearchCoroutine[None]:
    """Append the best rollout's levels. A rollout runs to full depth, and its reward is its mean prior."""
    root, depth = _TreeNode(task.start()), get_search_depth(task, config)
    best_reward, best_path = -math.inf, [root]
    for _ in range(config.rollouts):
        path = [root]
        while len(path) <= depth and not (len(path) > 1 and task.done(path[-1].state)):
            node = path[-1]
            if node.level is None:
                yield from _expand_node(node, task, config)
            if not node.children:
                break
            path.append(max(node.children, key=node.compute_puct_score))
        reward = sum(node.prior for node in path[1:]) / max(1, len(path) - 1)
        for node in path:
            node.visit_count += 1
            node.total_reward += reward
        if reward > best_reward:
            best_reward, best_path = reward, path
    for parent, child in pairwise(best_path):
        assert parent.level is not None
        levels.append(parent.level._replace(kept=torch.tensor([parent.children.index(child)])))


def _expand_node(node: _TreeNode, task: Task, config: Config) -> SearchCoroutine[None]:
    moves = task.act(node.state)
    (thinker,) = yield (task.think(node.state),)
    scores = fuse_level(config, moves, thinker)
    zeros = torch.zeros_like(thinker)
    evidence = LevelEvidence(thinker, observer=zeros, is_observed=zeros.bool())
    node.level = Level(moves, evidence, scores, kept=torch.empty(0, dtype=torch.int64))
    priors = scores.prior.tolist()
    require_finite(priors)
    node.children = [
        _TreeNode(state[None], prior) for state, prior in zip(moves.children, priors, strict=True)
    ]
