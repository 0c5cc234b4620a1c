"""`find` in pictures: an object detector proposes boxes, and the model verifies each one."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from vabs_fast.backends.base import View
from vabs_fast.config import Config
from vabs_fast.detectors.base import ObjectDetector
from vabs_fast.detectors.registry import get_detector
from vabs_fast.media import Box, Picture
from vabs_fast.parsing.noun_phrases import FUNCTION_WORDS, split_words, tokenize
from vabs_fast.parsing.targets import strip_article
from vabs_fast.pipelines.detection.candidates import list_regions, propose_candidates
from vabs_fast.pipelines.detection.detector import Detector
from vabs_fast.pipelines.detection.match_model import MIN_CONFIDENCE, load_match_model
from vabs_fast.pipelines.detection.search import MIN_MATCH_EVIDENCE, PictureSearch
from vabs_fast.pipelines.detection.verification import REJECTION_EVIDENCE, measure_evidence, verify_candidates
from vabs_fast.pipelines.document.sections import is_page
from vabs_fast.result import Match
from vabs_fast.scoring.calibration.policy import predict_probability
from vabs_fast.scoring.calibration.profile import get_profile_path
from vabs_fast.scoring.crop_scorer import CropScorer
from vabs_fast.utils.cancellation import ProgressCallback
from vabs_fast.utils.profiling import Profiler

# Any other function word starts a relation, as in "dog on a sofa". A detector would box either noun.
_RELATION_WORDS = (FUNCTION_WORDS | {"no"}) - split_words("of and right")
_TEXT_OR_POSITION = re.compile(r"[\d\"]|(?<!\w)'|\w (?:left|right) of ")
_PARTICIPLE = re.compile(r"\w*[aeiouy]\w*ing")
_MIN_LOCATION_PRIOR = 0.1


class RatedBox(NamedTuple):
    box: Box
    confidence: float  # that it is a match
    evidence: float  # the observer's, for its crop


def find_instances(
    pictures: Sequence[Picture], target: str, scorer: CropScorer, config: Config, profiler: Profiler
) -> list[Match]:
    """Return the matches in all pictures, by descending confidence."""
    phrase, report_progress = strip_article(target), profiler.report_progress
    matches = []
    for index, picture in enumerate(pictures):
        view, found = View.of(picture.to(scorer.backend.device), config.view_tokens), None
        if is_detector_suitable(phrase, scorer, config, partial(is_page, picture)):
            with profiler.pause():
                detector = select_detector(phrase, scorer, config)
            if detector:
                found = search_with_detector(view, index, phrase, detector, scorer, config, report_progress)
        if found is None:
            found = PictureSearch(view, index, Detector(scorer, phrase), report_progress).run(config.depth)
        matches += found
    return sorted(matches, key=lambda match: -match.confidence)


def is_detector_suitable(
    phrase: str, scorer: CropScorer, config: Config, is_text: Callable[[], bool]
) -> bool:
    """This loads nothing. The default detector was trained on photos, so it gets no page of text."""
    return _is_detector_enabled(phrase, scorer, config) and not (config.detector == "auto" and is_text())


def select_detector(phrase: str, scorer: CropScorer, config: Config) -> ObjectDetector | None:
    """Load the detector of `config`, or return None if the model itself must locate `phrase`."""
    if not _is_detector_enabled(phrase, scorer, config):
        return None
    detector = get_detector(config.detector, scorer.backend.device)
    return detector if detector and detector.accepts_phrase(phrase) else None


def _is_detector_enabled(phrase: str, scorer: CropScorer, config: Config) -> bool:
    if config.detector == "none" or not is_category_name(phrase):
        return False
    # The fitted confidence needs calibrated evidence, and a caller's own backend must cause no download.
    return config.detector != "auto" or bool(scorer.profile.evidence and hasattr(scorer.backend, "name"))


def is_category_name(phrase: str) -> bool:
    """Return whether `phrase` is English words that name no relation and no text to read."""
    words = [word for word, _, _ in tokenize(phrase)]
    if not phrase.isascii() or _TEXT_OR_POSITION.search(phrase):
        return False
    # A participle between two words is usually a verb with its object, as in "man riding horse".
    return _RELATION_WORDS.isdisjoint(words[:-1]) and not any(map(_PARTICIPLE.fullmatch, words[1:-1]))


def search_with_detector(
    view: View,
    picture_index: int,
    phrase: str,
    detector: ObjectDetector,
    scorer: CropScorer,
    config: Config,
    report_progress: ProgressCallback,
) -> list[Match] | None:
    """Return None if the model sees the target in `view` but in no candidate, as for an unknown word."""
    model = load_match_model()
    rated = list(rate_boxes(view, phrase, detector, scorer, config, report_progress))
    is_fitted = (detector.fingerprint, get_profile_path(scorer.backend).stem) == (
        model.detector_fingerprint,
        model.observer_fingerprint,
    )
    matches = [
        Match(box, confidence, picture_index, is_confidence_fitted=is_fitted)
        for box, confidence, _ in rated
        if confidence >= MIN_CONFIDENCE
    ]
    if matches or any(each.evidence >= MIN_MATCH_EVIDENCE for each in rated):
        return matches
    return None if measure_evidence([view], phrase, scorer)[0] >= MIN_MATCH_EVIDENCE else []


def rate_boxes(
    view: View,
    phrase: str,
    detector: ObjectDetector,
    scorer: CropScorer,
    config: Config,
    report_progress: ProgressCallback,
) -> Iterator[RatedBox]:
    """Run the detector, and then verify its boxes lazily, the most probable first."""
    model, regions = load_match_model(), list_regions(view.box, config.depth)
    candidates = propose_candidates(view.picture, regions, phrase, detector, report_progress)
    for box, features in verify_candidates(candidates, model.prior, view, phrase, scorer, report_progress):
        evidence = features["evidence"]
        if detector.fingerprint == model.detector_fingerprint:
            yield RatedBox(box, predict_probability(model.posterior, features), evidence)
        # Without an absolute logit, the best box's prior is always high, so only evidence can reject it.
        elif evidence >= REJECTION_EVIDENCE:
            yield RatedBox(box, predict_probability(model.portable_posterior, features), evidence)


def locate_best_candidate(
    picture: Picture, region: Box, phrase: str, detector: ObjectDetector, report_progress: ProgressCallback
) -> Box | None:
    """Return the detector's best box in a `region` that shows the target, or None if it is improbable."""
    for box, features in propose_candidates(picture, [region], phrase, detector, report_progress)[:1]:
        if predict_probability(load_match_model().prior, features) >= _MIN_LOCATION_PRIOR:
            return box
    return None
