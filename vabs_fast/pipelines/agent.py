"""`mode="agent"`: runs one episode, and converts it into a result."""

from vabs_fast.agent.episode import AgentInput, Episode, Turn
from vabs_fast.agent.loop import run_episodes
from vabs_fast.backends.base import Backend, View
from vabs_fast.media import Box
from vabs_fast.media.drawing import shrink_picture
from vabs_fast.parsing.question import match_option
from vabs_fast.request import RequestContext
from vabs_fast.result import THUMBNAIL_SIDE, PipelineOutput, Result, Step
from vabs_fast.scoring.answer import Answer, generate_answer
from vabs_fast.scoring.views import LocatedImage


def run(request: RequestContext) -> Result:
    config, backend = request.config, request.backend
    episode = Episode(AgentInput.of(request.media, config, backend), request.question, config)
    run_episodes([episode], backend, config, request.report_progress)
    return build_result(request, episode)


def build_result(request: RequestContext, episode: Episode) -> Result:
    answer = extract_answer(episode, request.backend)._replace(token_count=episode.token_count)
    output = PipelineOutput(answer, answer.probability, collect_images(episode))
    return Result.from_output(request, output, turns=list(map(_build_step, episode.turns)))


def extract_answer(episode: Episode, backend: Backend) -> Answer:
    """Return the last turn's answer. If it matches no option, ask the model to choose one."""
    question, text = episode.question, episode.answer or episode.turns[-1].reading.thought
    if not question.options:
        return Answer(text)
    if (choice := match_option(episode.answer, question.options)) is not None:
        return Answer(question.options[choice], choice)
    question = question._replace(context=f"{question.context}\nNotes: {text}".strip())
    return generate_answer(question, (episode.images[-1].view,), backend, 0)


def collect_images(episode: Episode) -> list[LocatedImage]:
    """Return the pictures that the tools cropped, with those boxes, or else the first picture."""
    views: dict[float, View] = {}
    boxes: dict[float, dict[str, Box]] = {}
    input_count = len(episode.images) - sum(len(turn.shown) for turn in episode.turns)
    for number, (view, position) in enumerate(episode.images[input_count:], input_count + 1):
        if position is not None:
            views[position] = view._replace(box=view.picture.box)
            boxes.setdefault(position, {})[f"image {number}"] = view.box
    first = LocatedImage(episode.images[0].view, {}, episode.images[0].place or 0)
    return [LocatedImage(view, boxes[position], position) for position, view in views.items()] or [first]


def _build_step(turn: Turn) -> Step:
    return Step(
        text=turn.text,
        thought=turn.reading.thought,
        call=turn.reading.call,
        answer=turn.reading.answer,
        observation=" ".join(part for part in turn.observation if isinstance(part, str)),
        error=turn.error,
        captions=list(turn.captions),
        previews=[shrink_picture(view.picture, THUMBNAIL_SIDE, view.box) for view, _ in turn.shown],
    )
