"""The two served models, and the choice between them for each request."""

from collections.abc import Callable
from functools import partial

from vabs_fast.server.formatters import ChatFormatter, Formatter, ResponsesFormatter
from vabs_fast.server.handler import PASSTHROUGH_MODE, Handler, ServerState, parse_body
from vabs_fast.server.passthrough import PassthroughHandler
from vabs_fast.server.protocol import ChatBody, CompletionBody, ResponsesBody
from vabs_fast.server.search import SearchHandler

SEARCH_MODEL = "vabs"


def list_model_names(state: ServerState) -> list[str]:
    """The first is the default, which serves any name that is not listed."""
    plain_name = _get_plain_model_name(state)
    return [plain_name] if state.settings.mode == PASSTHROUGH_MODE else [SEARCH_MODEL, plain_name]


def resolve_model_name(state: ServerState, name: str | None) -> str:
    names = list_model_names(state)
    return name if name in names else names[0]


def create_chat_handler(state: ServerState, data: bytearray) -> Handler:
    body = parse_body(ChatBody, data)
    include_usage = bool(body.stream_options and body.stream_options.include_usage)
    return _create_handler(state, body, partial(ChatFormatter, include_usage=include_usage))


def create_responses_handler(state: ServerState, data: bytearray) -> Handler:
    return _create_handler(state, parse_body(ResponsesBody, data), ResponsesFormatter)


def _create_handler(
    state: ServerState, body: CompletionBody, create_formatter: Callable[[str, int], Formatter]
) -> Handler:
    body.check_supported()
    needs_plain_model = body.includes_logprobs or body.vabs.mode == PASSTHROUGH_MODE
    if needs_plain_model or resolve_model_name(state, body.model) != SEARCH_MODEL:
        plain_name = _get_plain_model_name(state)
        return PassthroughHandler(state, body, create_formatter(plain_name, body.n or 1))
    body.reject_required_tool_call()
    return SearchHandler(state, body, create_formatter(SEARCH_MODEL, 1))


def _get_plain_model_name(state: ServerState) -> str:
    """A checkpoint directory that is itself named "vabs" must not hide the searching model."""
    name = state.settings.checkpoint_name
    return f"./{name}" if name == SEARCH_MODEL else name
