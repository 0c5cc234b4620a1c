"""The searching model: answers the last user message with `Reasoner.ask`."""

import json
import time
from dataclasses import asdict
from itertools import chain

from vabs_fast.backends.base import Prompt, SamplingParams, truncate_at_stop
from vabs_fast.errors import InputError
from vabs_fast.media import Media, Picture, Video
from vabs_fast.parsing.options import has_quoted_options
from vabs_fast.request import Request, resolve_mode
from vabs_fast.result import Result
from vabs_fast.search.node import Node
from vabs_fast.server.completions import CompletionHandler
from vabs_fast.server.formatters import Choice, Completion, Formatter
from vabs_fast.server.handler import Json, ServerState
from vabs_fast.server.json_limit import prune_schema, truncate_to_tokens
from vabs_fast.server.protocol import ChatMessage, CompletionBody
from vabs_fast.server.uploads import check_total_pixels, read_uploads
from vabs_fast.web import evidence
from vabs_fast.web.contents import serialize_turns

_DEFAULT_QUESTION = "Describe what you see."  # for a message with files and no text


class SearchHandler(CompletionHandler):
    def __init__(self, state: ServerState, body: CompletionBody, formatter: Formatter) -> None:
        self._arrival_time = time.perf_counter()
        super().__init__(state, body, formatter)
        if (body.n or 1) > 1:
            raise InputError(f"n: a search has one answer; for {body.n} samples, use the plain model")
        user_messages = [message for message in self._messages if message.role == "user"]
        if not user_messages:
            raise InputError("the request has no message from the user")
        self._question_message, self._options = user_messages[-1], body.vabs
        self._has_files = any(message.uploads for message in self._messages)
        text = self._question_message.text
        self._question = _DEFAULT_QUESTION if self._has_files and not text.strip() else text
        options, token_limit = self._options, self._token_limit
        system_text = "\n".join(message.text for message in self._messages if message.role == "system")
        # A system message may also request something other than the letter of an option.
        is_open = options.options is None and has_quoted_options(f"{system_text}\n{self._question}".strip())
        self._answer_options = () if is_open else options.options
        if token_limit and self._schema is not None and self._has_files:
            # A truncated field may fail validation, so the limit is applied to the assembled document.
            token_limit = max(token_limit, state.settings.config.max_new_tokens)
        config = state.settings.config.limit_tokens(token_limit)
        self._mode = options.mode or state.settings.mode
        self._config = config.override_beam(options.beam_width, options.depth)
        self._effort, self._latency_budget = (
            body.get_effort() or state.settings.effort,
            options.latency_budget,
        )
        is_anytime = resolve_mode(self._mode, self._config) == "auto" and options.boxes is None
        if self._latency_budget is None and is_anytime:
            self._latency_budget = state.settings.latency_budget
        self._parsed_schema = Request.parse(
            self._question,
            options.options,
            options.targets,
            self._mode,
            self._config,
            self._build_context({}),
            self._schema,
            options.boxes,
            self._effort,
            self._latency_budget,
        ).schema

    def _create_completion(self) -> Completion:
        return self._run_search() if self._has_files else self._generate_text_reply()

    def _run_search(self) -> Completion:
        options, reasoner = self._options, self._state.reasoner
        media, labels = self._read_media()
        self._prepare_stream({"image_size": media.size if isinstance(media, Video) else media[0].size})
        schema, json_limit = self._schema, self._parsed_schema and self._token_limit
        if self._parsed_schema and json_limit:
            schema = prune_schema(self._parsed_schema, json_limit)
        result = reasoner.ask(
            media,
            self._question,
            options=self._answer_options,
            targets=options.targets,
            boxes=options.boxes,
            schema=schema,
            context=self._build_context(labels),
            mode=self._mode,
            effort=self._effort,
            latency_budget=self._get_remaining_budget(),
            config=self._config,
            progress=lambda *_: self._send_events(),
            on_level=self._on_level if self._is_streaming and options.trace else None,
            on_text=self._on_text if self._is_streaming and not json_limit else None,
        )
        self._state.metrics.record_stats(result.stats)
        answer, answer_tokens, is_truncated = result.answer, result.answer_tokens, result.truncated
        if json_limit:
            # The object stays open if fields were pruned.
            answer = answer if schema == self._schema else answer.removesuffix("}") + ","
            answer = truncate_to_tokens(answer, json_limit, reasoner.backend)
            is_truncated |= answer != result.answer
            answer_tokens = json_limit if answer != result.answer else min(answer_tokens, json_limit)
        if result.choice is None:
            text = truncate_at_stop(answer, self._stop)
        else:
            # A client that puts lettered options in the question expects a letter.
            text = answer if options.options else str(result.letter)
        return Completion(
            [Choice(text, is_truncated and text == answer)],
            prompt_token_count=max(0, result.stats.tokens - answer_tokens),
            token_count=answer_tokens if result.choice is None or result.turns else 1,
            vabs=self._serialize_result(result, media),
        )

    def _get_remaining_budget(self) -> float | None:
        """The time in the queue and the decoding of the files count against the budget."""
        elapsed_seconds = time.perf_counter() - self._arrival_time
        return None if self._latency_budget is None else max(0, self._latency_budget - elapsed_seconds)

    def _read_media(self) -> tuple[Media, dict[ChatMessage, str]]:
        """Return the images of all messages in order, and labels that say which message has which.

        A video cannot be combined with other files, and `boxes` describe one image. In those cases only the
        latest files are used. An earlier video is dropped, and so is an earlier copy of a file.
        """
        max_pixels = self._state.settings.max_pixels
        latest, *earlier = (message for message in reversed(self._messages) if message.uploads)
        media = read_uploads(latest.uploads, max_pixels)
        if isinstance(media, Video) or self._options.boxes is not None:
            return media, {}
        pictures: dict[ChatMessage, tuple[Picture, ...]] = {latest: media}
        seen_files = {upload.data for upload in latest.uploads}
        for message in earlier:
            uploads = [each for each in message.uploads if not each.is_video and each.data not in seen_files]
            seen_files.update(upload.data for upload in uploads)
            if uploads and not isinstance(media := read_uploads(uploads, max_pixels), Video):
                pictures = {message: media} | pictures
                check_total_pixels(chain(*pictures.values()), max_pixels)
        labels, count = {}, 0
        for message, group in pictures.items():
            first, count = count + 1, count + len(group)
            labels[message] = f"[Image {first}]" if first == count else f"[Images {first} to {count}]"
        return tuple(chain(*pictures.values())), labels if len(labels) > 1 else {}

    def _build_context(self, labels: dict[ChatMessage, str]) -> str:
        """Return a transcript of everything but the question's text, with each message's image label."""
        lines = []
        for message in self._messages:
            text = "" if message is self._question_message else message.text
            if line := " ".join(filter(None, (labels.get(message), text))):
                lines.append(line if message.role == "system" else f"{message.role.title()}: {line}")
        return "\n".join(lines)

    def _generate_text_reply(self) -> Completion:
        """Answer a chat that has no files, such as a client's request for a title."""
        self._prepare_stream()
        prompt = Prompt((f"{self._build_context({})}\n{self._question}".strip(),))
        if self._schema is None:
            params = SamplingParams(self._config.max_new_tokens, self._stop, on_text=self._on_text)
        else:
            params = SamplingParams(
                self._config.max_new_tokens, schema=json.dumps(self._schema), verbatim=True
            )
        (generation,) = self._generate_replies(prompt, [params])
        text = truncate_at_stop(generation.text, self._stop)
        is_truncated = generation.finish_reason == "length" and text == generation.text
        return Completion([Choice(text, is_truncated)], generation.prompt_token_count, generation.token_count)

    def _serialize_result(self, result: Result, media: Media) -> Json:
        # Nodes are most of a result, so streamed ones are not repeated. Those of `auto` had no ranks yet.
        are_nodes_sent = self._is_streaming and self._formatter.supports_progress and result.mode != "auto"
        fields = result.to_dict(trace=self._options.trace and not are_nodes_sent)
        if self._options.trace:
            fields["turns"] = serialize_turns(result)
        if self._options.crops:
            fields["crops"] = evidence.serialize_regions(media, evidence.list_result_regions(result))
        return fields

    def _on_level(self, nodes: list[Node]) -> None:
        self._send_events(*self._formatter.format_progress({"nodes": [asdict(node) for node in nodes]}))

    def _on_text(self, text: str) -> None:
        self._stream_choice(0, self._withhold_suffix(truncate_at_stop(text, self._stop)).rstrip())
