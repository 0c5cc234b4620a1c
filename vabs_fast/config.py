"""`Config`, which holds the settings of every mode, and its presets."""

import math
import os
from dataclasses import dataclass, fields, replace
from typing import Annotated, Any, Literal

from annotated_types import Interval, MinLen

from vabs_fast.errors import InputError
from vabs_fast.utils.validation import validate_value

PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "eager": {"zoom": 0.56, "sure": 3.0, "settled": 0.97},
    "paper": {"evidence": "positive", "observer_softmax": "siblings", "delta": 1.84, "depth": 3},
    "prior-only": {"delta": math.inf},
    "observer-only": {"prior_weight": 0.0},
    "mcts": {"strategy": "mcts"},
    "adatooler": {"protocol": "adatooler", "max_calls": 3, "turn_tokens": 2048},
}
_BEAM_ONLY_FIELDS = (
    "strategy",
    "rollouts",
    "evidence",
    "observer_softmax",
    "delta",
    "prior_weight",
    "heuristic",
    "zoom",
    "sure",
)
_MAX_CLIENT_TOKENS = 1024


@dataclass(frozen=True, kw_only=True)
class Config:
    """Settings of the search and the agent. docs/reference/settings.md lists them."""

    strategy: Literal["beam", "mcts"] = "beam"  # `mcts` is the paper's baseline, which has no observer
    beam_width: Annotated[int, Interval(ge=1, le=64)] = 3  # the states kept at each level
    rollouts: Annotated[int, Interval(ge=1, le=1024)] = 8  # the number of descents under `mcts`
    # the number of levels; None stops at the level whose crops have the model's input resolution
    depth: Annotated[int, Interval(ge=0, le=32)] | None = None
    # log P(positive) - log P(negative), log P(positive), or the paper's Eq. 2
    evidence: Literal["log_odds", "positive", "sum_logs"] = "log_odds"
    positive_words: Annotated[tuple[str, ...], MinLen(1)] = ("Yes", "True", "Correct")  # tokens read as Yes
    negative_words: Annotated[tuple[str, ...], MinLen(1)] = ("No", "False", "Incorrect")  # tokens read as No
    observer_softmax: Literal["level", "siblings"] = "level"  # the candidates that are normalized together
    temperature: Annotated[float, Interval(ge=1e-3, le=1e3)] = 0.5  # of the priors' softmax
    beta: Annotated[float, Interval(ge=0, le=1e3)] = 2.0  # how steeply the prior's weight falls with entropy
    mu: Annotated[float, Interval(ge=-1e3, le=1e3)] = 0.5  # the entropy in bits at which that weight is 0.5
    delta: Annotated[float, Interval(ge=0)] = 0.0  # the entropy below which the observer is skipped
    prior_weight: Annotated[float, Interval(ge=0, le=1)] | None = None  # a fixed weight for the prior
    sure: Annotated[float, Interval(ge=-1e3, le=1e3)] | None = None  # the evidence that ends a level early
    # with `sure`, a child stays in the beam if its evidence is within this of the best
    margin: Annotated[float, Interval(ge=0, le=1e3)] = 1.0

    view_tokens: Annotated[int, Interval(ge=1, le=65536)] | None = None  # the maximum visual tokens of a view
    frames: Annotated[int, Interval(ge=1, le=4096)] | None = None  # the number sampled from a video
    # proposes the boxes of `find`: a hub name, a directory, "none", or "auto" for OWL-ViT
    detector: Annotated[str, MinLen(1)] = "auto"
    heuristic: bool = False  # adds the paper's Appendix I term to scores, which never changes a zoom's beam
    zoom: Annotated[float, Interval(ge=0.5, le=0.95)] = 0.7  # a corner crop's fraction of each side
    # with `sure`, the probability of an option that ends the search
    settled: Annotated[float, Interval(ge=0, le=1)] | None = None
    max_new_tokens: Annotated[int, Interval(ge=1, le=4096)] = 128  # the maximum length of an open answer

    max_calls: Annotated[int, Interval(ge=0, le=64)] = 6  # the agent's maximum tool calls, including failures
    min_calls: Annotated[int, Interval(ge=0, le=64)] = 0  # the calls that a constrained agent must make
    turn_tokens: Annotated[int, Interval(ge=1, le=32768)] = 512  # the maximum length of an agent's turn
    constrain: bool = True  # whether a local agent is constrained to the format and the tools' schemas
    sampling: Annotated[float, Interval(ge=0, le=10)] = 0.0  # the agent's temperature; 0 is greedy
    seed: Annotated[int, Interval(ge=0, le=2**32)] = 0  # for `sampling`
    protocol: Literal["labelled", "adatooler"] = "labelled"  # the agent's prompt format
    prompt_files: tuple[str, ...] | None = None  # Python files with a checkpoint's exact training prompts
    # the length of an image's side in the model's box coordinates; None selects it by architecture
    box_scale: Annotated[int, Interval(ge=2, le=100_000)] | None = None

    def __post_init__(self) -> None:
        if self.prompt_files is not None:
            object.__setattr__(self, "prompt_files", _validate_prompt_files(self.prompt_files))
        if isinstance(self.detector, os.PathLike):
            object.__setattr__(self, "detector", os.fspath(self.detector))
        for field in fields(self):
            if (value := getattr(self, field.name)) is not field.default:
                object.__setattr__(self, field.name, validate_value(field.name, value, field.type))
        if self.sure is not None and (self.delta or self.strategy != "beam"):
            raise InputError("sure needs the observer, so it does not go with delta or with mcts")
        if self.sure is None and (self.settled is not None or self.margin != Config.margin):
            raise InputError("margin and settled apply only with sure: start from the eager preset")
        if self.min_calls > (self.max_calls if self.constrain else 0):
            raise InputError("min_calls needs constrain, and cannot be above max_calls")
        if self.prompt_files and self.protocol != "adatooler":
            raise InputError("prompt_files apply only with the protocol adatooler")
        if 0 < self.sampling < 0.01:
            raise InputError("sampling must be 0, for greedy, or at least 0.01")

    @classmethod
    def preset(cls, name: str) -> "Config":
        if name not in PRESETS:
            raise InputError(f"unknown preset {name!r}: use one of {', '.join(PRESETS)}")
        return cls(**PRESETS[name])

    def override_beam(self, beam_width: int | None, depth: int | None) -> "Config":
        """Return a copy with `beam_width` and `depth` replaced where they are not None."""
        changes: dict[str, Any] = {"beam_width": beam_width, "depth": depth}
        changes = {name: value for name, value in changes.items() if value is not None}
        return replace(self, **changes) if changes else self

    def limit_tokens(self, max_tokens: int | None) -> "Config":
        """Return a copy with a client's `max_tokens`, capped because clients often send the context size."""
        return replace(self, max_new_tokens=min(max_tokens, _MAX_CLIENT_TOKENS)) if max_tokens else self

    def list_beam_overrides(self) -> list[str]:
        """Return the names of the non-default fields that only the beam search uses."""
        return [name for name in _BEAM_ONLY_FIELDS if getattr(self, name) != getattr(Config, name)]


def _validate_prompt_files(value: object) -> tuple[str, ...]:
    paths = value if isinstance(value, list | tuple) else [value]
    for path in paths:
        if not (isinstance(path, str | os.PathLike) and os.path.isfile(path)):
            raise InputError(
                f"prompt_files must be a file or a list of files: there is no file {path!r:.200}"
            )
    return tuple(map(str, paths))
