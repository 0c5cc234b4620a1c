"""`mode="auto"` on a video: parse the question, find the spans, and answer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from operator import attrgetter

from vabs_fast.errors import InputError
from vabs_fast.media import Box, Video, get_picture
from vabs_fast.media.video import VideoPart
from vabs_fast.parsing import temporal
from vabs_fast.parsing.options import has_quoted_options
from vabs_fast.parsing.planner import Plan, plan_question
from vabs_fast.parsing.temporal import Event, QuestionType, TemporalClause
from vabs_fast.parsing.timestamps import TimeReference, parse_time_reference
from vabs_fast.pipelines import auto, direct
from vabs_fast.pipelines.answer import build_native_views, finalize_draft, generate_debiased_answer
from vabs_fast.pipelines.video.frame_detector import FrameDetection
from vabs_fast.pipelines.video.scan import Span, VideoScan
from vabs_fast.pipelines.video.span_answers import (
    SpanAnswer,
    compute_span_answer,
    describe_spans,
    get_clause_interval,
    get_event_time,
    invert_spans,
    is_at_span_end,
    select_option,
)
from vabs_fast.pipelines.video.spans import Occurrence, SpanSearch
from vabs_fast.request import RequestContext
from vabs_fast.result import PipelineOutput, Result
from vabs_fast.scoring.answer import Answer
from vabs_fast.scoring.confidence import NOT_FOUND_FACTOR, compute_confidence
from vabs_fast.scoring.views import LocatedImage, build_frame_view, build_image_parts, describe_layout
from vabs_fast.search.node import Node

# Both are per target. Each occurrence adds one frame to the answer's prompt, and one to the evidence.
_MAX_SHOWN_OCCURRENCES, _MAX_MARKED_OCCURRENCES = 8, 32
_MOMENT_FRAME_COUNT, _MOMENT_FRAME_SECONDS = 3, 1.0  # An activity needs the frames around its moment too.
_EDGE_SECONDS = 0.01  # A moment is at least this far inside the video.

type _Detections = Mapping[str, Sequence[FrameDetection]]

_get_best_detection: Callable[[Occurrence], FrameDetection] = attrgetter("best_detection")


def run(request: RequestContext) -> Result:
    return Result.from_output(request, answer_question(request))


def answer_question(
    request: RequestContext, scan_video: Callable[..., VideoScan] = VideoScan
) -> PipelineOutput:
    """A caller with several questions about one video passes a memoized `scan_video`."""
    assert isinstance(request.media, Video)
    core_question = temporal.extract_core_question(request.question.text)
    return _VideoPipeline(request, request.media, scan_video).answer_core_question(core_question)


class _VideoPipeline:
    """The state of one question about one video: its scan and its searches so far."""

    def __init__(self, request: RequestContext, video: Video, scan_video: Callable[..., VideoScan]) -> None:
        self._request, self._video, self._scan_video = replace(request, media=video), video, scan_video
        self._searches: dict[str, SpanSearch] = {}

    def answer_core_question(self, text: str) -> PipelineOutput:
        """`text` is the core question. The model's prompt always has the full question."""
        question, given_targets = self._request.question, self._request.targets
        reference = parse_time_reference(text, self._video.duration)
        if reference and (output := self._answer_at_time(reference)):
            return output
        if order_question := temporal.parse_order_question(text, question.options):
            return self._answer_order(*order_question)
        if (clause := temporal.parse_temporal_clause(text)) and clause.event.subject:
            return self._answer_with_clause(clause)
        if timed_event := temporal.parse_timed_event(text):
            question_type, event = timed_event
            event = event._replace(subject=given_targets[0]) if given_targets else event
            if not event.subject:
                return direct.answer_question(self._request)
            return self._answer_time(question_type, event)
        plan = self._plan_question(text)
        if not plan.targets:
            return direct.answer_question(self._request)
        return self._answer_from_best_frames(plan.targets, plan.asks_presence)

    def _plan_question(self, text: str) -> Plan:
        question, given_targets = self._request.question, self._request.targets
        if temporal.is_activity_question(text) and not given_targets:
            return Plan()
        question = question._replace(text=f"{text}?") if text else question
        return plan_question(question, given_targets, self._request.backend)

    def _answer_at_time(self, reference: TimeReference) -> PipelineOutput | None:
        """Return None if the time is outside the video and may be of something else, such as a timetable."""
        video, (start, end, main_clause) = self._video, reference
        if start == end and (start == 0 or video.start <= start <= video.duration):
            return self._answer_at_moment(start, main_clause)
        if max(start, video.start) < min(end, video.duration):
            return self._answer_in_interval((start, end), main_clause)
        if temporal.is_activity_question(main_clause):
            raise InputError(
                f"the question's time is outside the video's {video.start:g} s to {video.duration:g} s"
            )
        return None

    def _answer_at_moment(self, timestamp: float, text: str) -> PipelineOutput:
        request, video = self._request, self._video
        edge = min(_EDGE_SECONDS, video.length / 2)
        timestamp = min(max(timestamp, video.start + edge), video.duration - edge)
        if targets := self._plan_question(text).targets:
            return self._search_frames([timestamp], targets)
        max_radius = _MOMENT_FRAME_COUNT * _MOMENT_FRAME_SECONDS / 2
        radius = min(max_radius, timestamp - video.start, video.duration - timestamp)
        part = VideoPart(video, timestamp - radius, timestamp + radius)
        config = replace(request.config, frames=_MOMENT_FRAME_COUNT)
        output = direct.answer_question(replace(request, media=part, config=config))
        return output._replace(images=[build_frame_view(video, timestamp, config.view_tokens)])

    def _answer_in_interval(self, interval: Span, text: str) -> PipelineOutput:
        part = VideoPart(self._video, *interval)
        return _VideoPipeline(self._request, part, self._scan_video).answer_core_question(text)

    def _answer_time(self, question_type: QuestionType, event: Event) -> PipelineOutput:
        occurrences, spans = self._find_event(event)
        # A frame that matches "man open the door" only approximates the time, so the model answers.
        span_answer = compute_span_answer(question_type, event, spans, self._video) if event.verb else None
        if event.verb == "leaves":  # An occurrence that lasts until the end is not part of the answer.
            ended = [each for each in occurrences if each.span[1] < round(self._video.duration, 3)]
            occurrences = ended or occurrences
        get_detection = _get_best_detection
        if question_type == "when" and (event.verb != "stays" or event.ordinal_index is not None):
            get_detection = attrgetter("last_detection" if is_at_span_end(event) else "first_detection")
        output = self._answer_from_spans(span_answer, {event.subject: occurrences}, get_detection)
        if event.is_absence and spans:
            budget = self._request.config.view_tokens
            return output._replace(images=[build_frame_view(self._video, sum(spans[0]) / 2, budget)])
        return output

    def _answer_order(self, index: int, subjects: Sequence[str]) -> PipelineOutput:
        found = {subject: self._find_occurrences(Event(subject, ordinal_index=index)) for subject in subjects}
        order = sorted((each[0].span, subject) for subject, each in found.items() if each)
        text = f"The {order[index][1]}." if order else "None of them was found."
        return self._answer_from_spans(SpanAnswer(text), found)

    def _answer_with_clause(self, clause: TemporalClause) -> PipelineOutput:
        """Answer the main clause from the interval that `temporal_clause` selects."""
        name, (occurrences, spans) = clause.event.subject, self._find_event(clause.event)
        if not spans:
            return self._answer_from_spans(None, {name: occurrences})
        occurrences, span = occurrences[:1], spans[0]
        question_type, event = temporal.parse_timed_event(clause.main_clause) or (None, Event(""))
        is_positive = not (event.is_absence or event.is_negated)
        if question_type == "whether" and event.subject and is_positive and clause.relation != "while":
            # "Does the dog appear after the cat?" compares two timestamps. The cat need not have left.
            main_occurrences = self._find_occurrences(event)[:1]
            clause_time = get_event_time(clause.event, span)
            is_true = any(
                (get_event_time(event, each.span) < clause_time) == (clause.relation == "before")
                for each in main_occurrences
            )
            return self._answer_from_spans(
                SpanAnswer("Yes." if is_true else "No."), {name: occurrences, event.subject: main_occurrences}
            )
        start, end = get_clause_interval(clause, span, self._video)
        if end <= start:
            return self._answer_from_spans(None, {name: occurrences})
        output = self._answer_in_interval((start, end), clause.main_clause)
        factors = (each.best_detection.confidence for each in occurrences)
        return output._replace(
            confidence=output.confidence and compute_confidence(output.confidence, *factors)
        )

    def _answer_from_best_frames(self, targets: Sequence[str], asks_presence: bool) -> PipelineOutput:
        """Answer a question that needs each target's best frame, but no span boundaries."""
        best = {target: self._find_best_detection(target) for target in targets}
        if len(targets) > 1:
            best |= self._find_shared_frame(targets)
        found = {
            name: [detection] if self._is_present(name, detection) else [] for name, detection in best.items()
        }
        if not (all(found.values()) or asks_presence):
            # A presupposed object may be too small for one view of its frame.
            return self._search_frames(sorted({each.timestamp for each in best.values()}), list(best))
        images = self._build_images(found)
        notes = [describe_spans(name, []) for name, each in found.items() if not each]
        boxes = ({name: best[name].box for name in image.boxes} for image in images)
        note = " ".join(notes) or describe_layout(*boxes)
        answer = self._generate_answer(images, note)
        return self._build_output(answer, images, found, found)

    def _find_best_detection(self, target: str) -> FrameDetection:
        """Return the best frame, even below the threshold. For "last car", that of the last occurrence."""
        event = temporal.parse_ordinal_event(target)
        search = self._searches[target] = self._get_search(event.subject)
        if event.ordinal_index is not None and (occurrences := self._find_occurrences(event)):
            return occurrences[0].best_detection
        return max(search.detector.detections, key=lambda detection: detection.quality)

    def _find_shared_frame(self, targets: Sequence[str]) -> dict[str, FrameDetection]:
        """Return the detections in the best frame that contains all `targets`, or an empty dict."""
        frames = [
            {name: self._searches[name].detections_by_time[timestamp] for name in targets}
            for timestamp in self._scan.selected_times
        ]
        shared = [frame for frame in frames if all(map(self._is_present, frame, frame.values()))]
        return max(shared, key=lambda frame: min(each.evidence for each in frame.values()), default={})

    def _is_present(self, target: str, detection: FrameDetection) -> bool:
        detector = self._searches[target].detector
        return detector.is_confirmed and detector.is_present(detection)

    def _search_frames(self, timestamps: Sequence[float], targets: Sequence[str]) -> PipelineOutput:
        """Search the frames at `timestamps` as images."""
        pictures = tuple(get_picture(self._video, timestamp) for timestamp in timestamps)
        output = auto.answer_question(replace(self._request, media=pictures, targets=targets))
        return output._replace(
            images=[image._replace(position=timestamps[int(image.position)]) for image in output.images],
            trace=[replace(node, place=timestamps[int(node.place)]) for node in output.trace],
        )

    def _answer_from_spans(
        self,
        span_answer: SpanAnswer | None,
        found: Mapping[str, Sequence[Occurrence]],
        get_evidence: Callable[[Occurrence], FrameDetection] = _get_best_detection,
    ) -> PipelineOutput:
        """Use `span_answer` if it fits the request. Otherwise prompt the model with the spans."""
        request, question = self._request, self._request.question
        best = {name: list(map(_get_best_detection, each)) for name, each in found.items()}
        evidence = {name: list(map(get_evidence, each)) for name, each in found.items()}
        has_instructions = question.context or has_quoted_options(question.text)
        if span_answer and not question.options and not has_instructions:
            answer = finalize_draft(request, Answer(span_answer.text))
        elif span_answer and (choice := select_option(span_answer, question.options)) is not None:
            answer = finalize_draft(request, Answer(question.options[choice], choice))
        else:
            notes = [
                describe_spans(name, [each.span for each in occurrences])
                for name, occurrences in found.items()
            ]
            shown = self._build_images(best) if any(best.values()) else build_native_views(request)
            answer = self._generate_answer(shown, " ".join(notes))
        return self._build_output(
            answer, self._build_images(evidence, _MAX_MARKED_OCCURRENCES), best, evidence
        )

    def _generate_answer(self, images: Sequence[LocatedImage], note: str) -> Answer:
        return generate_debiased_answer(self._request, build_image_parts(images), note)

    @cached_property
    def _scan(self) -> VideoScan:
        return self._scan_video(self._video, self._request.config.frames, self._request.report_progress)

    def _get_search(self, subject: str) -> SpanSearch:
        """Return the search for `subject`, scanning the selected frames on first use."""
        request = self._request

        def report_detections(detections: list[FrameDetection]) -> None:
            if request.on_level:
                request.on_level([self._build_node(subject, detection) for detection in detections])

        if subject not in self._searches:
            search = SpanSearch(self._scan, subject, request.scorer, request.config)
            search.scan_frames(report_detections)
            self._searches[subject] = search
        return self._searches[subject]

    def _find_occurrences(self, event: Event) -> list[Occurrence]:
        """Return all occurrences of `event`, or the one at its `ordinal_index`."""
        occurrences = self._get_search(event.subject).find_occurrences()
        return occurrences if event.ordinal_index is None else occurrences[event.ordinal_index :][:1]

    def _find_event(self, event: Event) -> tuple[list[Occurrence], list[Span]]:
        """Return the occurrences that `event` depends on, and its spans."""
        if not event.is_absence:
            occurrences = self._find_occurrences(event)
            return occurrences, [each.span for each in occurrences]
        occurrences = self._find_occurrences(Event(event.subject))
        spans = invert_spans([each.span for each in occurrences], self._video)
        return occurrences, spans if event.ordinal_index is None else spans[event.ordinal_index :][:1]

    def _build_images(
        self, detections: _Detections, max_count: int = _MAX_SHOWN_OCCURRENCES
    ) -> list[LocatedImage]:
        """Return the detections' frames in chronological order, or the middle frame if there are none."""
        crops: dict[float, dict[str, Box]] = {}
        for name, each in detections.items():
            for number, detection in enumerate(each[:max_count], 1):
                label = name if number == 1 else f"{name} {number}"
                crops.setdefault(detection.timestamp, {})[label] = detection.crop
        crops = crops or {timestamp: {} for timestamp in self._video.list_even_times(1)}
        budget = self._request.config.view_tokens
        return [
            build_frame_view(self._video, timestamp, budget)._replace(boxes=crops[timestamp])
            for timestamp in sorted(crops)
        ]

    def _build_output(
        self,
        answer: Answer,
        images: Sequence[LocatedImage],
        detections: _Detections,
        evidence: _Detections,
    ) -> PipelineOutput:
        """`detections` determine the confidence, and `evidence` is selected in the trace."""
        missing = [name for name, each in detections.items() if not each]
        confidences = [detection.confidence for each in detections.values() for detection in each]
        factor = min([*confidences, NOT_FOUND_FACTOR] if missing else confidences)
        trace = [
            self._build_node(name, detection, is_selected=detection in selected)
            for name, selected in evidence.items()
            for detection in sorted({*self._searches[name].detector.detections, *selected})
        ]
        return PipelineOutput(answer, compute_confidence(factor, answer.probability), images, missing, trace)

    def _build_node(self, target: str, detection: FrameDetection, is_selected: bool = False) -> Node:
        """The scan has no thinker, so the observer's score is the node's score."""
        scale = self._request.profile.evidence
        evidence = scale.absent + detection.evidence * (scale.present - scale.absent) if scale else None
        return Node(
            target=target,
            depth=0,
            path=(f"{detection.timestamp:.1f} s",),
            state=detection.crop,
            prior_evidence=None,
            observer_evidence=evidence,
            prior=1,
            observation=detection.confidence,
            entropy=0,
            prior_weight=0,
            observer_weight=1,
            score=detection.confidence,
            rank=0 if is_selected else None,
            place=detection.timestamp,
        )
