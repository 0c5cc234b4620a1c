"""Proposes crops around the bounding box that the model generates, for a model without attention maps."""

from functools import partial

from vabs_fast.backends.base import Backend, Prompt, SamplingParams, generate_one
from vabs_fast.backends.box_format import BoxFormat, get_box_format
from vabs_fast.media.geometry import build_square_box, get_centre
from vabs_fast.parsing.boxes import DEFAULT_BOX_FORMAT, format_box_request, parse_view_boxes
from vabs_fast.scoring.crop_scorer import CropScore, CropScorer
from vabs_fast.search.proposers import Proposal, Proposer
from vabs_fast.search.proposers.grid import propose_grid

_CROP_SCALE = 0.56  # Four crops of this size cover their parent.
_MAX_BOX_TOKENS = 48


def create_proposer(scorer: CropScorer, target: str, beam_width: int) -> Proposer:
    """Works with any model. Its priors are weak, so all four children of each likely crop may be needed."""
    return Proposer(partial(propose_from_grounding, scorer.backend, target), _CROP_SCALE, 4 * beam_width)


def propose_from_grounding(backend: Backend, target: str, score: CropScore, side: float) -> list[Proposal]:
    """Many models cannot localize, so a grid follows the generated box."""
    view, grid = score.view, propose_grid(score.view, side)
    known_format = get_box_format(backend)
    prompt = Prompt((view, format_box_request(f"the {target}", known_format or DEFAULT_BOX_FORMAT)))
    reply = generate_one(backend, prompt, SamplingParams(_MAX_BOX_TOKENS)).text
    # A model uses the unit that it was trained on, whatever the prompt says. If that is unknown, try each.
    centres = [
        get_centre(box)
        for box_format in ([known_format] if known_format else [DEFAULT_BOX_FORMAT, BoxFormat(scale=None)])
        for box in parse_view_boxes(reply, view, box_format, backend.get_resolution(view))[:1]
    ]
    boxes = dict.fromkeys(build_square_box(centre, side, view.picture.box) for centre in centres)
    return [Proposal(f"box {n}", box, 2 * len(grid) / n) for n, box in enumerate(boxes, 1)] + grid
