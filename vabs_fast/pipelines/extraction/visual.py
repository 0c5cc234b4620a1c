"""Finds the evidence for a value that is visible but not printed, such as a colour in a photo."""

from collections.abc import Sequence
from dataclasses import replace

from vabs_fast.backends.base import View
from vabs_fast.media.geometry import build_square_box, find_peak, get_mean_side
from vabs_fast.parsing.schema import Field
from vabs_fast.pipelines.extraction import review
from vabs_fast.pipelines.extraction.fields import FieldReader, FieldReading, format_field_question
from vabs_fast.request import RequestContext
from vabs_fast.result import FieldValue
from vabs_fast.scoring.confidence import FIELD_PRESENCE, estimate_presence
from vabs_fast.scoring.crop_scorer import CropQuery, CropScore
from vabs_fast.scoring.views import LocatedImage, build_image_parts

_MIN_VALUE_PROBABILITY = 0.2  # A less probable value is read again from a crop.
_CROP_SCALE = 0.6  # of the mean side of a view


def find_best_image(
    request: RequestContext, field: Field, images: Sequence[LocatedImage]
) -> tuple[CropScore, LocatedImage]:
    query = CropQuery(field.label or request.question.text, format_field_question(field))
    scores = request.scorer.score_crops([image.view for image in images], query)
    return max(zip(scores, images, strict=True), key=lambda pair: pair[0].log_odds)


def verify_reading(
    reader: FieldReader, field: Field, reading: FieldReading, images: Sequence[LocatedImage]
) -> FieldValue:
    if not field.path or reading.value is None:
        return review.build_value(reading)
    score, image = find_best_image(reader.request, field, images)
    # A model generates some value for any field, so an optional one must also be detected.
    if field.is_optional and estimate_presence(FIELD_PRESENCE, score.features) < 0.5:
        return FieldValue(None, None)
    view, box = score.view, score.view.box
    if score.attention is not None and not field.is_list:
        side = _CROP_SCALE * get_mean_side(view.box)
        box = build_square_box(find_peak(score.attention, view.box), side, view.picture.box)
        if reading.probability is not None and reading.probability < _MIN_VALUE_PROBABILITY:
            # The whole pictures, which give the crop its context, are already in the KV cache.
            crop = View(view.picture, box, reader.request.config.view_tokens)
            (second,) = reader.read_fields([field], [(*build_image_parts(images), crop)])
            reading = max(reading, second, key=lambda each: each.probability or 0)
    return replace(
        review.build_value(reading), box=None if reading.value is None else box, place=image.position
    )
