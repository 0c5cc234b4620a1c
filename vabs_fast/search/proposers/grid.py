"""Proposes a grid of crops, which finds a target that no other signal points to."""

from vabs_fast.backends.base import View
from vabs_fast.media.geometry import tile_box
from vabs_fast.search.proposers import Proposal


def propose_grid(view: View, side: float) -> list[Proposal]:
    return [Proposal(f"part {n}", box, 1.0) for n, box in enumerate(tile_box(view.box, side, side), 1)]
