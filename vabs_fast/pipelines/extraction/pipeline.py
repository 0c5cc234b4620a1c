"""Answers a request with a schema. The model chooses each value, and the page's text spells it."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

from vabs_fast.backends.base import Generation
from vabs_fast.media import Video
from vabs_fast.parsing.question import Question
from vabs_fast.parsing.schema import Field, Schema
from vabs_fast.pipelines import beam
from vabs_fast.pipelines.answer import MAX_DIRECT_PAGES, build_native_views
from vabs_fast.pipelines.extraction import review, visual
from vabs_fast.pipelines.extraction.document import Document
from vabs_fast.pipelines.extraction.drafts import Draft
from vabs_fast.pipelines.extraction.fields import (
    FieldReader,
    FieldReading,
    append_notes,
    format_field_question,
    strip_sentence,
)
from vabs_fast.pipelines.extraction.lists import ListReader, is_printed_list
from vabs_fast.pipelines.extraction.scalars import select_value
from vabs_fast.pipelines.extraction.structures import read_structure
from vabs_fast.pipelines.video import pipeline as video
from vabs_fast.pipelines.video.scan import VideoScan
from vabs_fast.request import RequestContext
from vabs_fast.result import FieldValue, PipelineOutput, Result
from vabs_fast.scoring.answer import Answer, compute_content_probability
from vabs_fast.scoring.confidence import compute_confidence
from vabs_fast.scoring.views import LocatedImage, build_image_parts

type _Extraction = tuple[list[FieldValue], list[LocatedImage]]


def run(request: RequestContext) -> Result:
    assert request.schema
    schema, reader = request.schema, FieldReader(request)
    if request.mode == "direct":
        values, images = _extract_directly(reader, schema)
    elif request.mode == "search":
        values, images = _extract_by_search(reader, schema, beam.answer_question)
    elif isinstance(request.media, Video):
        answer_question = partial(video.answer_question, scan_video=cache(VideoScan))
        values, images = _extract_by_search(reader, schema, answer_question)
    else:
        values, images = _extract_from_pictures(reader, schema)

    fields = {field.name: value for field, value in zip(schema.fields, values, strict=True)}
    document = schema.join_values([each.value for each in values])
    data = schema.validate(document)
    answer = Answer(
        json.dumps(document, ensure_ascii=False),
        token_count=reader.token_count,
        truncated=any(each.truncated for each in values),
    )
    if request.on_text:
        request.on_text(answer.text)
    images = [
        image._replace(
            boxes={name: v.box for name, v in fields.items() if v.box and v.place == image.position}
        )
        for image in images
    ]
    missing = [name for name, each in fields.items() if each.value is None]
    confidence = compute_confidence(*(each.confidence for each in values))
    is_confident = not any(each.needs_review for each in values)
    output = PipelineOutput(
        answer, confidence, images, missing, stop_reason="confident" if is_confident else None
    )
    return Result.from_output(request, output, data=data, fields=fields)


def build_draft(field: Field, generation: Generation, presence: float) -> Draft:
    probability = compute_content_probability(generation, field.label)
    return Draft(strip_sentence(field, generation.text), probability, presence)


def _extract_directly(reader: FieldReader, schema: Schema) -> _Extraction:
    """Read every field by direct inference, without the page's text, verification or evidence."""
    images = build_native_views(reader.request)
    reader.request.report_progress("Answering")
    readings = reader.read_fields(schema.fields, [build_image_parts(images)] * len(schema.fields))
    # With a latency budget, this is the fallback of `auto`, whose callers rely on `needs_review`.
    reason = reader.request.deadline.is_set and review.UNVERIFIED
    return [review.flag_value(review.build_value(each), reason) for each in readings], images


def _extract_from_pictures(reader: FieldReader, schema: Schema) -> _Extraction:
    request, document = reader.request, Document(reader.request, schema.fields)
    scalars = [field for field in schema.fields if field.value_type != "other"]
    values = dict(zip(scalars, _read_scalars(reader, scalars, document), strict=True))
    for done, field in enumerate(schema.fields):
        if field not in values:
            request.report_progress("Checking", done, len(schema.fields))
            values[field] = _read_json_field(reader, field, document)
    return [values[field] for field in schema.fields], document.images


def _read_json_field(reader: FieldReader, field: Field, document: Document) -> FieldValue:
    if document.is_text:
        if is_printed_list(field):
            value = ListReader(reader, field, document).read()
        else:
            value = read_structure(reader, field, document)
        if value:
            return value
    images = _select_images(reader.request, field, document)
    (reading,) = reader.read_fields([field], [document.build_prefix(images)])
    if document.is_text:
        return review.flag_unprinted(review.build_value(reading), is_choice=False)
    value = _build_unprinted_value(reader, field, reading, document, images)
    return review.flag_value(
        value, field.is_list and len(images) < len(document.images) and review.PARTIAL_TEXT
    )


def _read_scalars(reader: FieldReader, fields: Sequence[Field], document: Document) -> list[FieldValue]:
    images = [_select_images(reader.request, field, document) for field in fields]
    parts = list(map(document.build_prefix, images))
    reader.request.report_progress("Answering")
    generations = reader.generate_drafts(fields, parts)
    values: dict[int, FieldValue] = {}
    if document.is_text or document.candidates:
        drafts = map(build_draft, fields, generations, reader.score_presence(fields, parts))
        for n, (field, draft) in enumerate(zip(fields, drafts, strict=True)):
            value = None if field.value_type == "choice" else select_value(field, draft, document)
            if value and (value.text or document.is_text):  # A photo may show what its text lacks.
                values[n] = value
    indices = [n for n in range(len(fields)) if n not in values]
    readings = reader.complete_drafts(
        [fields[n] for n in indices],
        [parts[n] for n in indices],
        dict(enumerate(generations[n] for n in indices)),
        document.conventions,
    )
    for done, (n, reading) in enumerate(zip(indices, readings, strict=True)):
        reader.request.report_progress("Checking", done, len(indices))
        values[n] = _build_unprinted_value(reader, fields[n], reading, document, images[n])
    return [values[n] for n in range(len(fields))]


def _select_images(request: RequestContext, field: Field, document: Document) -> list[LocatedImage]:
    """Return overviews if the text carries the detail, and otherwise photos at the model's own resolution."""
    if document.is_text:
        return document.overviews
    if len(document.images) <= MAX_DIRECT_PAGES:
        return build_native_views(request)
    _, image = visual.find_best_image(request, field, document.images)
    return build_native_views(request, [image.position])


def _build_unprinted_value(
    reader: FieldReader, field: Field, reading: FieldReading, document: Document, images: list[LocatedImage]
) -> FieldValue:
    is_choice = field.value_type == "choice"
    if is_choice or not document.is_text:
        value = visual.verify_reading(reader, field, reading, images)
        if value.box and document.is_text:
            value = replace(value, box=document.restore_box(value.box, int(value.place)))
        return review.flag_unprinted(value, is_choice)
    return review.flag_unprinted(replace(review.build_value(reading), confidence=None), is_choice)


def _extract_by_search(
    reader: FieldReader, schema: Schema, answer_question: Callable[[RequestContext], PipelineOutput]
) -> _Extraction:
    """`answer_question` locates each field as it would a question's target."""
    request, values = reader.request, []
    images: dict[float, LocatedImage] = {}
    for field in schema.fields:
        question = Question(format_field_question(field) or request.question.text)
        targets = [field.label] if field.path else []
        output = answer_question(replace(request, question=question, targets=targets, on_text=None))
        reader.token_count += output.answer.token_count
        found = [image for image in output.images if image.boxes][:1]
        images |= {image.position: image for image in found or output.images[:1]}
        if output.missing and field.is_optional:
            values.append(FieldValue(None, None))
            continue
        (reading,) = reader.read_fields([field], [append_notes(build_image_parts(found), output.answer.text)])
        value = replace(review.build_value(reading), confidence=output.confidence)
        if found and reading.value is not None:
            value = replace(value, box=next(iter(found[0].boxes.values())), place=found[0].position)
        values.append(review.flag_value(value, bool(output.missing) and review.MAY_BE_ABSENT))
    return values, list(images.values())
