"""Proposes a crop that the search for another target has already encoded.

A second prompt on an encoded view costs about a tenth of a new view.
"""

import torch

from vabs_fast.media import Box
from vabs_fast.media.geometry import CellGrid, get_area
from vabs_fast.scoring.crop_scorer import CropScore
from vabs_fast.search.proposers import Proposal


def propose_shared(box: Box, score: CropScore, _: float) -> list[Proposal]:
    """Return `box` with its fraction of the attention, or else of the area, and then the remainder."""
    view = score.view
    if score.attention is None:
        weight = min(1, get_area(box) / get_area(view.box))
    else:
        cells = CellGrid(attention := torch.tensor(score.attention), view.box)
        weight = float((attention.flatten() * cells.compute_masks(cells.upload([box]))).sum())
    return [Proposal("shared", box, weight), Proposal("remainder", view.box, max(0, 1 - weight))]
