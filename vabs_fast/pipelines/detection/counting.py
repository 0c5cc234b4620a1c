"""Answers "how many" by counting detections, since direct inference miscounts small objects."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from statistics import median

from num2words import num2words  # type: ignore[import-untyped]

from vabs_fast.backends.base import View
from vabs_fast.media import Video
from vabs_fast.media.geometry import get_mean_side
from vabs_fast.parsing.noun_phrases import FUNCTION_WORDS, split_words, tokenize
from vabs_fast.parsing.options import has_quoted_options
from vabs_fast.pipelines import direct
from vabs_fast.pipelines.answer import build_native_views, finalize_draft, generate_final_answer
from vabs_fast.pipelines.detection.pipeline import find_instances
from vabs_fast.pipelines.detection.search import locate_best_proposal
from vabs_fast.pipelines.document.sections import is_page
from vabs_fast.request import RequestContext
from vabs_fast.result import Match, PipelineOutput, Result
from vabs_fast.scoring.answer import Answer
from vabs_fast.scoring.confidence import UNVERIFIED_FACTOR, compute_confidence
from vabs_fast.scoring.views import LocatedImage, build_image_parts, build_whole_views

_COUNT_PHRASE = re.compile(
    r"\b(?:how many|count(?: all)?(?: of)? the(?: number of)?|the(?: total)? number of) (?=\w)"
)
# Any other word after the noun is a condition, such as "on the left", that detection cannot test.
_FILLER_WORDS = split_words(
    "are is there can could do does you i we be see seen count find spot visible shown present appear "
    "pictured have has contain show in on all total altogether here the this image picture photo photograph "
    "scene ? . !"
)
_UNCOUNTABLE_WORDS = split_words("different distinct kinds types sorts colours colors more fewer times")
_IRREGULAR_PLURALS = {"people": "person", "men": "man", "women": "woman", "children": "child", "buses": "bus"}
_MAX_QUESTION_LENGTH = 500
_LARGE_SIDE_FRACTION = 1 / 8  # of the picture's mean side; direct inference resolves such an object


def is_counting_request(request: RequestContext) -> bool:
    """Return whether the question only asks how many of one object a single large photo shows."""
    if isinstance(request.media, Video) or len(request.media) > 1 or request.targets:
        return False
    if not parse_counted_object(request.question.text):
        return False
    (picture,) = request.media
    resolution = request.backend.get_resolution(View.of(picture, request.config.view_tokens))
    # A page states its numbers in text, and direct inference loses no detail of a small picture.
    return math.prod(picture.size) > 2 * math.prod(resolution) and not is_page(picture)


def parse_counted_object(question: str) -> str | None:
    """Return "red car" for "How many red cars are there?", or None if it is not an unconditional count."""
    # Instructions on how to answer often follow the question mark.
    text = " ".join(question[:_MAX_QUESTION_LENGTH].lower().split()).partition("?")[0]
    if not (phrase := _COUNT_PHRASE.search(text)):
        return None
    before = [word for word, _, _ in tokenize(text[: phrase.start()])]
    after = [word for word, _, _ in tokenize(text[phrase.end() :])]
    end = next((n for n, word in enumerate(after) if word in FUNCTION_WORDS | _FILLER_WORDS), len(after))
    target, other_words = after[:end], {*before, *after[end:]} - {"what", "please", "tell", "me", ","}
    if not target or not other_words <= _FILLER_WORDS or _UNCOUNTABLE_WORDS.intersection(target):
        return None
    # "The number of the bus" is written on it.
    if "number of" in phrase[0] and _singularize(target[-1]) == target[-1]:
        return None
    return " ".join([*target[:-1], _singularize(target[-1])])


def _singularize(noun: str) -> str:
    """The result is used only in prompts, so an error on a rare plural is harmless."""
    if noun in _IRREGULAR_PLURALS:
        return _IRREGULAR_PLURALS[noun]
    return re.sub(r"(?<=ss|sh|ch)es$|(?<=x)es$|(?<![su])s$", "", re.sub(r"(?<=\w\w)ies$", "y", noun))


def run(request: RequestContext) -> Result:
    media, config, name = request.media, request.config, parse_counted_object(request.question.text)
    assert name
    assert not isinstance(media, Video)
    (image,) = build_whole_views(media, config, config.view_tokens)
    # The model counts large objects itself. They occlude each other, and a search finds their parts.
    large_side = _LARGE_SIDE_FRACTION * get_mean_side(image.view.box)
    box = locate_best_proposal(image.view, name, request.scorer)
    if box and get_mean_side(box) >= large_side:
        return direct.run(request)
    if config.detector == "auto":  # The default detector misses many small objects, so it undercounts.
        config = replace(config, detector="none")
    matches = find_instances(media, name, request.scorer, config, request.profiler)
    # The median ignores one loose box among small ones.
    if matches and median(get_mean_side(match.box) for match in matches) >= large_side:
        return direct.run(request)
    images = [image._replace(boxes={f"{name} {n}": match.box for n, match in enumerate(matches, 1)})]
    if matches:
        return Result.from_output(request, _answer_from_matches(request, matches, images))
    # The question may be about something that is written or known, and not visible.
    parts = build_image_parts(build_native_views(request))
    answer = generate_final_answer(request, parts, f"A search found no {name}.")
    confidence = compute_confidence(UNVERIFIED_FACTOR, answer.probability)
    return Result.from_output(request, PipelineOutput(answer, confidence, images, [name]))


def matches_count(text: str, count: int) -> bool:
    return text.lower().strip(" .") in (str(count), num2words(count))


def _answer_from_matches(
    request: RequestContext, matches: Sequence[Match], images: Sequence[LocatedImage]
) -> PipelineOutput:
    count, options = len(matches), request.question.options
    confidence = compute_confidence(*(match.confidence for match in matches))
    if not options and not has_quoted_options(request.question.text):
        return PipelineOutput(finalize_draft(request, Answer(str(count))), confidence, images)
    if indices := [n for n, option in enumerate(options) if matches_count(option, count)]:
        return PipelineOutput(Answer(options[indices[0]], indices[0]), confidence, images)
    # The options may be ranges, the count may be wrong, or the prompt may request more than a count.
    answer = generate_final_answer(request, (images[0].view,), f"A close search counted {count}.")
    return PipelineOutput(answer, compute_confidence(UNVERIFIED_FACTOR, answer.probability), images)
