"""One run of the agent on one question: what it has been shown, and what it has said."""

from collections.abc import Sequence
from typing import NamedTuple

from vabs_fast.agent import wire
from vabs_fast.agent.pattern import build_turn_pattern
from vabs_fast.agent.protocols import AgentProtocol, caption, create_protocol
from vabs_fast.agent.tools import Shown, Tools, find_tool
from vabs_fast.backends.base import Backend, Generation, Message, Parts, Prompt
from vabs_fast.config import Config
from vabs_fast.media import Media, Video
from vabs_fast.parsing.question import Question


class Turn(NamedTuple):
    text: str
    reading: wire.TurnReading
    shown: Sequence[Shown] = ()
    captions: Sequence[str] = ()  # Each image in `shown` has one, whether or not the model is told it.
    error: str | None = None  # This says why the call gave nothing.
    observation: Parts = ()  # the user message that answers the call
    token_count: int = 0


class AgentInput(NamedTuple):
    """The media as the agent first sees it. Any number of episodes can start from one."""

    images: Sequence[Shown]
    video: Video | None
    protocol: AgentProtocol
    box_scale: int | None

    @classmethod
    def of(cls, media: Media, config: Config, backend: Backend | None = None) -> "AgentInput":
        box_scale = config.box_scale or (backend.box_scale if backend else None)
        protocol = create_protocol(config, backend, box_scale)
        video = media if isinstance(media, Video) else None
        return cls(protocol.first_images(media), video, protocol, box_scale)


class Episode:
    def __init__(self, given: AgentInput, question: Question, config: Config) -> None:
        self.question, self.images = question, list(given.images)
        self.video, self.box_scale = given.video, given.box_scale
        self._protocol, self._config = given.protocol, config
        self.turns: list[Turn] = []
        self.finished = False
        self.prompt = self._protocol.prompt(question, self.images, self.video)

    @property
    def calls(self) -> int:
        return sum(turn.reading.call is not None for turn in self.turns)

    @property
    def failed_calls(self) -> int:
        return sum(turn.error is not None for turn in self.turns)

    @property
    def token_count(self) -> int:
        return sum(turn.token_count for turn in self.turns)

    @property
    def answer(self) -> str:
        return self.turns[-1].reading.answer

    @property
    def well_formed(self) -> bool:
        """Tells whether every turn kept to the format, every call worked, and the last turn answered."""
        return all(turn.reading.well_formed and not turn.error for turn in self.turns) and bool(self.answer)

    def pattern(self) -> str:
        may_call, may_answer = self.calls < self._config.max_calls, self.calls >= self._config.min_calls
        has_frames = self.video is not None or self._protocol.takes_images_as_frames
        return build_turn_pattern(
            len(self.images), has_frames, len(self.question.options), may_call, may_answer
        )

    def step(self, said: Generation, backend: Backend | None = None) -> None:
        """Takes the model's turn and runs its call, which fails if `backend` has no room for the images."""
        turn = Turn(said.text, wire.read_turn(said.text), token_count=said.token_count)
        call = turn.reading.call
        if call is None or self.calls >= self._config.max_calls:
            error = None if call is None else "no more calls are allowed"
            self._add(turn._replace(error=error), said, ())
            self.finished = True
            return
        note = self._protocol.last_call_note if self.calls + 1 == self._config.max_calls else ()
        first = len(self.images) + 1
        try:
            shown, observation = self._run(wire.read_call(call), first)
            parts = (*observation, *note)
            if (
                backend
                and backend.count_remaining_tokens(self._build_next_prompt(said, parts))
                < self._config.turn_tokens
            ):
                raise wire.CallError("there is no room for more images, so answer now")
        except wire.CallError as error:
            self._add(turn._replace(error=str(error)), said, (" ".join([f"Error: {error}.", *note]),))
        else:
            captions = [caption(each, number, self.video) for number, each in enumerate(shown, first)]
            self._add(turn._replace(shown=shown, captions=captions), said, parts)

    def _run(self, call: wire.Call, first: int) -> tuple[list[Shown], Parts]:
        protocol = self._protocol
        tools = Tools(self.images, self.video, protocol.budget, self.box_scale, protocol.pixel_size)
        shown = protocol.fitted(tools.run(call))
        return shown, protocol.observation(find_tool(call), shown, first, self.video)

    def _build_next_prompt(self, said: Generation, parts: Parts) -> Prompt:
        return self.prompt.add_messages(said.to_message(), *([Message("user", parts)] if parts else []))

    def _add(self, turn: Turn, said: Generation, parts: Parts) -> None:
        self.turns.append(turn._replace(observation=parts))
        self.images += turn.shown
        self.prompt = self._build_next_prompt(said, parts)
