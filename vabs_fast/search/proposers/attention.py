"""Proposes crops around the peaks of the model's attention, and then a grid over the remainder."""

import os

import torch
from torch import Tensor

from vabs_fast.backends.base import View
from vabs_fast.media.geometry import CellGrid, build_square_box
from vabs_fast.scoring.crop_scorer import CropScore, CropScorer
from vabs_fast.search.proposers import Proposal, ProposalTensors, Proposer
from vabs_fast.search.proposers.grid import propose_grid

GPU_PROPOSALS_VARIABLE = "VABS_GPU_PROPOSALS"
_PEAK_COUNT = 3
_CROP_SCALE = 0.45


def create_proposer(scorer: CropScorer, target: str, beam_width: int) -> Proposer | None:
    """Requires calibrated heads. They localize well, so one zoom for each likely crop is enough."""
    if not scorer.profile.heads:
        return None
    is_on_gpu = os.environ.get(GPU_PROPOSALS_VARIABLE) == "1" and scorer.backend.device.type == "cuda"
    propose_on_device = compute_proposals if is_on_gpu else None
    return Proposer(propose_from_attention, _CROP_SCALE, beam_width + 1, propose_on_device)


def propose_from_attention(score: CropScore, side: float) -> list[Proposal]:
    return compute_proposals(torch.tensor(score.attention), score.view, side).to_list()


def compute_proposals(attention: Tensor, view: View, side: float) -> ProposalTensors:
    """A crop's weight is the attention inside it that no earlier peak's crop contains."""
    cells, tiles, bounds = CellGrid(attention, view.box), propose_grid(view, side), view.picture.box
    corner_boxes = [build_square_box(corner, side, bounds) for corner in (bounds[:2], bounds[2:])]
    fixed_boxes = cells.upload([*corner_boxes, *(tile.box for tile in tiles)])
    (min_origin, min_end), (max_origin, _) = fixed_boxes[:2].view(2, 2, 2)
    size, remaining = min_end - min_origin, attention.flatten()
    half_size, peak_boxes, peak_values = size / 2, [], []
    for _ in range(_PEAK_COUNT):
        cell_index = remaining.argmax(0, keepdim=True)
        centre = cells.compute_centroid(remaining, cell_index)
        origin = (centre - half_size).round().clamp(min_origin, max_origin)
        peak_boxes.append(box := torch.cat([origin, origin + size]))
        # A crop may be smaller than a cell of a coarse map.
        mask = cells.compute_masks(box).index_fill_(0, cell_index, True)
        peak_values.append(remaining * mask)
        remaining = remaining.masked_fill(mask, 0)
    tile_masks = cells.compute_masks(fixed_boxes[2:])
    weights = torch.cat([torch.stack(peak_values), remaining * tile_masks]).sum(1, dtype=size.dtype)
    is_valid = weights > 0
    is_valid[_PEAK_COUNT:].logical_or_(~tile_masks.any(1))
    actions = [*(f"peak {n + 1}" for n in range(_PEAK_COUNT)), *(tile.action for tile in tiles)]
    return ProposalTensors(actions, torch.cat([torch.stack(peak_boxes), fixed_boxes[2:]]), weights, is_valid)
