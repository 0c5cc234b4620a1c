"""Uses the model itself as a detector: scores views for a target, and proposes boxes in them."""

from collections.abc import Sequence
from typing import NamedTuple

from vabs_fast.backends.base import Backend, Prompt, SamplingParams, View, generate_one
from vabs_fast.backends.box_format import get_box_format
from vabs_fast.parsing.boxes import DEFAULT_BOX_FORMAT, format_box_request, parse_view_boxes
from vabs_fast.pipelines.detection.segmentation import Proposal, propose_boxes
from vabs_fast.scoring.crop_scorer import CropQuery, CropScorer

_MAX_GROUNDING_TOKENS = 512
_MAX_COUNT_TOKENS = 2


class Detection(NamedTuple):
    view: View
    evidence: float  # calibrated: 0 is typical of an absent target, and 1 of a clearly visible one
    proposals: list[Proposal]  # by descending weight; empty below `min_evidence`, or if localization fails


class Detector(NamedTuple):
    scorer: CropScorer
    target: str

    @property
    def backend(self) -> Backend:
        return self.scorer.backend

    def detect(self, views: Sequence[View], min_evidence: float, is_zoomed: bool = True) -> list[Detection]:
        """Propose boxes only in views that reach `min_evidence`. For `is_zoomed`, see `propose_boxes`."""
        scores = self.scorer.score_crops(views, CropQuery(self.target, keep_head_maps=True))
        evidences = [score.features.evidence for score in scores]
        maps = [score.head_maps for score in scores if score.head_maps is not None]
        indices = [index for index, evidence in enumerate(evidences) if evidence >= min_evidence]
        proposals: dict[int, list[Proposal]] = {}
        if indices and (not maps or get_box_format(self.backend)):
            proposals = dict(
                zip(indices, self._generate_proposals([views[index] for index in indices]), strict=True)
            )
        if maps:
            proposals = {n: proposals.get(n) or propose_boxes(views[n], maps[n], is_zoomed) for n in indices}
        return [
            Detection(view, evidences[index], proposals.get(index, [])) for index, view in enumerate(views)
        ]

    def has_single_instance(self, view: View) -> bool:
        question = f"How many {self.target}s are in this image? Answer with one word."
        reply = generate_one(self.backend, Prompt((view, question)), SamplingParams(_MAX_COUNT_TOKENS)).text
        return reply.lower().strip(" .") in ("one", "1")

    def _generate_proposals(self, views: Sequence[View]) -> list[list[Proposal]]:
        """Prompt the model for bounding boxes."""
        backend, box_format = self.backend, get_box_format(self.backend) or DEFAULT_BOX_FORMAT
        prompts = [Prompt((view, format_box_request(f"every {self.target}", box_format))) for view in views]
        generations = backend.generate(prompts, [SamplingParams(_MAX_GROUNDING_TOKENS)] * len(views))
        boxes_by_view = (
            parse_view_boxes(generation.text, view, box_format, backend.get_resolution(view))
            for generation, view in zip(generations, views, strict=True)
        )
        return [[Proposal(box, 1 / len(boxes)) for box in boxes] for boxes in boxes_by_view]
