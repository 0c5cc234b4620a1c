"""The thinker and the actor: a proposer lists the crops of a scored view that are worth scoring next.

To add one, write a module with a `create_proposer` function, and list it in `registry.py`.
"""

from collections.abc import Callable
from itertools import compress
from typing import NamedTuple

from torch import Tensor

from vabs_fast.backends.base import View
from vabs_fast.media import Box
from vabs_fast.scoring.crop_scorer import CropScore


class Proposal(NamedTuple):
    action: str  # its name in the trace
    box: Box
    weight: float  # its unnormalized prior


class ProposalTensors(NamedTuple):
    """Proposals on a device. Their number is fixed on the host, so unused ones are masked by `is_valid`."""

    actions: list[str]
    boxes: Tensor
    weights: Tensor
    is_valid: Tensor

    def to_list(self) -> list[Proposal]:
        """Return the valid proposals."""
        rows = zip(self.actions, self.boxes.long().tolist(), self.weights.tolist(), strict=True)
        proposals = (Proposal(action, tuple(box), weight) for action, box, weight in rows)
        return list(compress(proposals, self.is_valid.tolist()))


type ProposeFunction = Callable[[CropScore, float], list[Proposal]]
"""Takes a scored view and the side length of its crops. Together the crops must cover the view."""

type DeviceProposeFunction = Callable[[Tensor, View, float], ProposalTensors]
"""Takes an attention map on its device, its view and the side length. It must not wait for the device."""


class Proposer(NamedTuple):
    propose: ProposeFunction
    crop_scale: float  # a crop's side, as a fraction of its parent's mean side
    max_zoom_count: int  # the maximum number of crops that a search scores below the first level
    propose_on_device: DeviceProposeFunction | None = None  # It replaces `propose`, with equal results.
