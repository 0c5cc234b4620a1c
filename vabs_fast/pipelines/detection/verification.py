"""The observer of `find`: the model scores a crop of each probable candidate."""

from collections.abc import Iterator, Sequence
from itertools import batched

from vabs_fast.backends.base import View
from vabs_fast.media import Box
from vabs_fast.media.geometry import get_size
from vabs_fast.pipelines.detection.candidates import Candidate
from vabs_fast.pipelines.detection.search import MIN_CROP_SIDE
from vabs_fast.scoring.calibration.policy import Features, predict_probability
from vabs_fast.scoring.calibration.profile import Profile
from vabs_fast.scoring.crop_scorer import CropQuery, CropScorer
from vabs_fast.utils.cancellation import ProgressCallback

# Between these two priors, verification ends after a run of consecutive rejections.
_MIN_PRIOR, _ALWAYS_VERIFIED_PRIOR = 0.05, 0.3
_MAX_INITIAL_REJECTIONS, _MAX_REJECTIONS = 4, 2  # before the first acceptance, and after one
REJECTION_EVIDENCE = 0.5  # halfway between a typical absent target and a typical present one
_CONTEXT_MARGIN = 0.2  # of a box's longer side, on each side of it
_MIN_EVIDENCE, _MAX_EVIDENCE = -2, 2  # Another model's extreme scores stay in the range that was fitted.


def verify_candidates(
    candidates: Sequence[Candidate],
    prior_weights: Features,
    full_view: View,
    phrase: str,
    scorer: CropScorer,
    report_progress: ProgressCallback,
) -> Iterator[Candidate]:
    """Score candidates lazily, by descending prior, and yield each with the feature "evidence"."""

    def get_prior(candidate: Candidate) -> float:
        return predict_probability(prior_weights, candidate.features)

    queue = sorted(
        (each for each in candidates if get_prior(each) >= _MIN_PRIOR), key=get_prior, reverse=True
    )
    remaining_rejections, batch_size = _MAX_INITIAL_REJECTIONS, scorer.get_batch_size()
    for index, batch in enumerate(batched(queue, batch_size)):
        if remaining_rejections <= 0 and get_prior(batch[0]) < _ALWAYS_VERIFIED_PRIOR:
            break
        report_progress("Verifying", index * batch_size, len(queue))
        views = [full_view._replace(box=build_crop_box(each.box, full_view.picture.box)) for each in batch]
        for (box, features), evidence in zip(batch, measure_evidence(views, phrase, scorer), strict=True):
            yield Candidate(box, {**features, "evidence": evidence})
            remaining_rejections = (
                remaining_rejections - 1 if evidence < REJECTION_EVIDENCE else _MAX_REJECTIONS
            )


def measure_evidence(views: Sequence[View], phrase: str, scorer: CropScorer) -> list[float]:
    """Return each view's calibrated log-odds of `phrase`, without reading attention."""
    scorer = scorer._replace(profile=Profile(evidence=scorer.profile.evidence))
    scores = scorer.score_crops(views, CropQuery(phrase))
    return [min(max(score.features.evidence, _MIN_EVIDENCE), _MAX_EVIDENCE) for score in scores]


def build_crop_box(box: Box, bounds: Box) -> Box:
    """The margin is small, because the evidence for a crop also counts any neighbour in it."""
    sides = get_size(box)
    x, y = (max(round(_CONTEXT_MARGIN * max(sides)), (MIN_CROP_SIDE - side) // 2) for side in sides)
    return (
        max(box[0] - x, bounds[0]),
        max(box[1] - y, bounds[1]),
        min(box[2] + x, bounds[2]),
        min(box[3] + y, bounds[3]),
    )
