"""The request bodies of OpenAI's chat and responses APIs, behind one interface."""

from abc import ABC, abstractmethod
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field

from vabs_fast.errors import InputError
from vabs_fast.media import Box
from vabs_fast.parsing.question import MAX_CHARACTERS
from vabs_fast.server.handler import Json
from vabs_fast.server.uploads import MAX_FILES, FilePart, Upload, decode_data_url

_MAX_BEAM_WIDTH, _MAX_DEPTH, _MAX_TARGETS = 8, 12, 4
_MAX_MESSAGES, _MAX_CHOICES, _MAX_TOP_LOGPROBS = 256, 32, 20
_MAX_BIASED_TOKENS = 1024

Text = Annotated[str, Field(max_length=MAX_CHARACTERS)]
_TokenLimit = Annotated[int, Field(ge=1)] | None
_Penalty = Annotated[float, Field(ge=-2, le=2)] | None
_LogitBias = dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]]
_TextType = Literal["text", "input_text", "output_text", "reasoning_text", "refusal"]
_FileType = Literal["image_url", "video_url", "file", "input_image", "input_file"]
_ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None
_NEAREST_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


class _Url(BaseModel):
    url: str


class _ContentPart(BaseModel):
    """The two APIs differ in the names of the types, and in whether a URL is nested."""

    type: Literal[_TextType, _FileType]
    text: Text = ""
    image_url: _Url | str | None = None
    video_url: _Url | str | None = None
    file: FilePart | None = None
    file_data: str | None = None
    filename: Annotated[str, Field(max_length=1000)] | None = None

    def decode_content(self) -> str | Upload:
        if self.type not in get_args(_FileType):
            return self.text
        if self.file:
            return self.file.decode_upload()
        if self.file_data:
            return FilePart(file_data=self.file_data, filename=self.filename).decode_upload()
        url = self.image_url or self.video_url or ""
        return decode_data_url(url if isinstance(url, str) else url.url)


_Content = Annotated[list[_ContentPart], Field(max_length=MAX_FILES)] | Text | None


class _MessageBody(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: _Content = None
    tool_calls: Any = None
    tool_call_id: Any = None

    def decode_message(self) -> "ChatMessage":
        call_id = str(self.tool_call_id or "") if self.role == "tool" else None
        return ChatMessage(
            self.role, self.content, self.tool_calls if self.role == "assistant" else None, call_id
        )


class ChatMessage:
    """A message of either API, with its files decoded from base64."""

    def __init__(
        self, role: str, content: _Content, tool_calls: Any = None, tool_call_id: str | None = None
    ) -> None:
        """`tool_calls` is not validated yet. `tool_call_id` is None unless this is a function's result."""
        self.role = "system" if role == "developer" else role
        self.tool_calls, self.tool_call_id = tool_calls, tool_call_id
        self.parts = [each.decode_content() for each in content] if isinstance(content, list) else []
        self.parts = self.parts or [content if isinstance(content, str) else ""]
        self.text = "\n".join(part for part in self.parts if isinstance(part, str) and part)
        self.uploads = [part for part in self.parts if isinstance(part, Upload)]


class _SearchOptions(BaseModel):
    """The request's `vabs` field."""

    model_config = ConfigDict(extra="forbid")

    mode: str | None = None
    effort: str | None = None
    latency_budget: Annotated[float, Field(ge=0)] | None = None
    options: Annotated[list[str], Field(max_length=26)] | None = None
    targets: Annotated[list[str], Field(max_length=_MAX_TARGETS)] | None = None
    boxes: Annotated[dict[str, Box], Field(max_length=_MAX_TARGETS)] | None = None
    beam_width: Annotated[int, Field(ge=1, le=_MAX_BEAM_WIDTH)] | None = None
    depth: Annotated[int, Field(ge=0, le=_MAX_DEPTH)] | None = None
    trace: bool = False
    crops: bool = False


class _NamedSchema(BaseModel):
    json_schema: Json | None = Field(default=None, alias="schema")


class _ResponseFormat(BaseModel):
    """A chat request nests the schema under `json_schema`, and a responses request does not."""

    type: Literal["text", "json_object", "json_schema"]
    nested: _NamedSchema = Field(_NamedSchema(), alias="json_schema")
    flat: Json | None = Field(default=None, alias="schema")

    def get_schema(self) -> Json | None:
        if self.type == "text":
            return None
        return self.flat or self.nested.json_schema or {"type": "object"}


class _Reasoning(BaseModel):
    effort: _ReasoningEffort = None


class PlainModelFields(BaseModel):
    """The fields that only the plain model validates, because they have no effect on a search."""

    top_k: Annotated[int, Field(ge=-1)] | None = None  # -1 and 0 keep every token
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    frequency_penalty: _Penalty = None
    presence_penalty: _Penalty = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    logit_bias: Annotated[_LogitBias, Field(max_length=_MAX_BIASED_TOKENS)] | None = None
    chat_template_kwargs: Json | None = None


class CompletionBody(BaseModel, ABC):
    """The fields that both routes accept. The plain model checks the others, which are in `model_extra`."""

    model_config = ConfigDict(extra="allow")

    model: str | None = None
    stream: bool | None = None
    stop: Annotated[list[Text], Field(max_length=16)] | Text | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    n: Annotated[int, Field(ge=1, le=_MAX_CHOICES)] | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=_MAX_TOP_LOGPROBS)] | None = None
    reasoning_effort: _ReasoningEffort = None
    reasoning: _Reasoning | None = None
    tool_choice: Any = None
    vabs: _SearchOptions = _SearchOptions()

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or ()))

    @property
    def includes_logprobs(self) -> bool:
        return bool(self.logprobs or self.top_logprobs)

    @property
    def requires_tool_call(self) -> bool:
        return _requires_call(self.tool_choice)

    def get_reasoning_effort(self) -> str | None:
        return self.reasoning_effort or (self.reasoning.effort if self.reasoning else None)

    def get_effort(self) -> str | None:
        """Return the effort of `Reasoner.ask` that the request asks for, if any."""
        level = self.get_reasoning_effort()
        return self.vabs.effort or (level and _NEAREST_EFFORTS.get(level, level))

    @property
    @abstractmethod
    def token_limit(self) -> int | None: ...

    @abstractmethod
    def get_schema(self) -> Json | None: ...

    @abstractmethod
    def decode_messages(self) -> list[ChatMessage]: ...

    @abstractmethod
    def check_supported(self) -> None:
        """Reject the fields that cannot be ignored."""

    def reject_required_tool_call(self) -> None:
        if self.requires_tool_call:
            raise InputError(
                "this model calls no tools, so none can be required; for JSON, set a response format"
            )


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatBody(CompletionBody):
    messages: Annotated[list[_MessageBody], Field(min_length=1, max_length=_MAX_MESSAGES)]
    stream_options: _StreamOptions | None = None
    max_tokens: _TokenLimit = None
    max_completion_tokens: _TokenLimit = None
    response_format: _ResponseFormat | None = None
    function_call: Any = None
    audio: Any = None

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def get_schema(self) -> Json | None:
        return self.response_format.get_schema() if self.response_format else None

    def decode_messages(self) -> list[ChatMessage]:
        return [message.decode_message() for message in self.messages]

    def check_supported(self) -> None:
        if _requires_call(self.function_call):
            raise InputError("function_call is not supported: use tools and tool_choice")
        if self.audio:
            raise InputError("audio is not supported")


class _InputItem(BaseModel):
    """A message has `role` and `content`, and a tool's result has `output`. Any other item is empty."""

    model_config = ConfigDict(extra="allow")

    type: Any = None
    call_id: Any = None
    role: Literal["system", "developer", "user", "assistant", "tool"] = "tool"
    content: _Content = None
    output: _Content = None

    def decode_message(self) -> ChatMessage:
        calls = [self.model_dump(exclude={"content", "output"})] if self.type == "function_call" else None
        call_id = str(self.call_id or "") if self.type == "function_call_output" else None
        return ChatMessage(self.role, self.content or self.output, calls, call_id)


class _TextSettings(BaseModel):
    format: _ResponseFormat | None = None


class ResponsesBody(CompletionBody):
    input: Annotated[list[_InputItem], Field(min_length=1, max_length=_MAX_MESSAGES)] | Text
    instructions: Text | None = None
    max_output_tokens: _TokenLimit = None
    text: _TextSettings | None = None
    include: list[str] | None = None
    previous_response_id: Any = None
    conversation: Any = None

    @property
    def includes_logprobs(self) -> bool:
        return super().includes_logprobs or "message.output_text.logprobs" in (self.include or ())

    @property
    def token_limit(self) -> int | None:
        return self.max_output_tokens

    def get_schema(self) -> Json | None:
        return self.text.format.get_schema() if self.text and self.text.format else None

    def decode_messages(self) -> list[ChatMessage]:
        system = [ChatMessage("system", self.instructions)] if self.instructions else []
        if isinstance(self.input, str):
            return [*system, ChatMessage("user", self.input)]
        return system + [item.decode_message() for item in self.input]

    def check_supported(self) -> None:
        if self.previous_response_id or self.conversation:
            raise InputError("this server keeps no conversations: send the earlier turns in input")


def _requires_call(choice: object) -> bool:
    is_auto = isinstance(choice, dict) and choice.get("mode") == "auto"
    return choice not in (None, "none", "auto") and not is_auto
