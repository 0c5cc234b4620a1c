"""Greedy decoding and sampling, optionally constrained by a pattern or a schema."""

import functools
import random
from collections.abc import Collection, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vabs_fast.backends.base import Generation, SamplingParams, TokenLogprob, require_finite
from vabs_fast.engine.penalties import apply_penalties
from vabs_fast.engine.speculation import NgramProposer
from vabs_fast.errors import InputError, ModelError
from vabs_fast.ops.dispatch import upload

MAX_PATTERN_OVERRUN = 160  # Completing a pattern may take this many tokens beyond `max_tokens`.

type _TopLogprobs = Sequence[tuple[int, float]]


class Vocabulary:
    def __init__(self, tokenizer: Any, end_token_ids: Collection[int]) -> None:
        self._tokenizer, self.end_token_ids = tokenizer, end_token_ids
        self._get_matcher = functools.lru_cache(64)(self._compile_grammar)

    def decode(self, tokens: list[int], kept_special_ids: frozenset[int] = frozenset()) -> str:
        omitted = self._special_ids - kept_special_ids if kept_special_ids else self.end_token_ids
        return self._tokenizer.decode(
            [t for t in tokens if t not in omitted], skip_special_tokens=not kept_special_ids
        )

    def encode(self, text: str | bytes) -> list[int]:
        text = text.decode(errors="replace") if isinstance(text, bytes) else text
        return self._tokenizer.encode(text, add_special_tokens=False)

    def check_logit_bias(self, logit_bias: Sequence[tuple[int, float]]) -> None:
        if logit_bias and (token := max(logit_bias)[0]) >= (size := len(self._tokenizer)):
            raise InputError(f"logit_bias: token id {token} is not below the vocabulary size of {size}")

    def describe_token(self, token: int, logprob: float, top_logprobs: _TopLogprobs = ()) -> TokenLogprob:
        if token in self._special_ids:
            data, text = b"", self._tokenizer.convert_ids_to_tokens(token)
        else:  # `decode` would lose a partial character, and with some tokenizers a leading space.
            data = self._guidance_tokenizer.decode_bytes([token]) if token < self.size else b""
            text = data.decode(errors="replace")
        return TokenLogprob(text, logprob, data, tuple(self.describe_token(*each) for each in top_logprobs))

    @functools.cached_property
    def _special_ids(self) -> set[int]:
        added = self._tokenizer.added_tokens_decoder
        return {index for index, token in added.items() if token.special} | set(self.end_token_ids)

    @functools.cached_property
    def size(self) -> int:
        return self._guidance_tokenizer.vocab_size

    def create_matcher(self, pattern: str | None, schema: str | None = None) -> Any:
        """Return a new llguidance matcher for `pattern` or `schema`, or None if neither is given."""
        return self._get_matcher(pattern, schema).deep_copy() if pattern or schema else None

    def _compile_grammar(self, pattern: str | None, schema: str | None) -> Any:
        from llguidance import LLMatcher

        if schema:
            # With flexible whitespace, a small model can pad its reply indefinitely.
            layout: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
            grammar = LLMatcher.grammar_from_json_schema(schema, defaults=layout)
        else:
            grammar = LLMatcher.grammar_from_regex(pattern or "")
        matcher = LLMatcher(self._guidance_tokenizer, grammar, log_level=0)
        if matcher.is_error():
            raise InputError(f"a reply cannot be constrained by this schema: {matcher.get_error():.200}")
        return matcher

    @functools.cached_property
    def _guidance_tokenizer(self) -> Any:
        """llguidance treats every added token as a control token, but `<think>` must match as text."""
        import llguidance.hf

        stock = llguidance.hf.from_tokenizer(self._tokenizer, eos_token=min(self.end_token_ids), slices=[])
        special = self._special_ids
        tokens = [b"\xff" * (i in special) + stock.decode_bytes([i]) for i in range(stock.vocab_size)]
        attributes = SimpleNamespace(eos_token_id=min(self.end_token_ids), bos_token_id=None, tokens=tokens)
        encoder = functools.partial(self.encode)
        vars(encoder).update(vars(attributes))
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(encoder))


class Draw(NamedTuple):
    """A sampled token, on the host."""

    token: int
    logprob: float
    top_logprobs: _TopLogprobs = ()


class Sampler:
    """The state of one reply. Tokens forced by a grammar are appended together, in one forward pass."""

    def __init__(self, vocabulary: Vocabulary, params: SamplingParams, reply_prefix: str = "") -> None:
        """`reply_prefix` is the start of the reply, if the chat template has written it."""
        self._vocabulary, self.params, self._reply_prefix = vocabulary, params, reply_prefix
        vocabulary.check_logit_bias(params.logit_bias)
        self.random, self.top_logprob_count = random.Random(params.seed), params.top_logprobs or 0
        self.adjusts_logits = params.has_penalties or bool(params.logit_bias)
        self._prompt_ids = np.empty(0, np.int64)
        self._matcher = vocabulary.create_matcher(params.pattern, params.schema)
        if self._matcher:
            self._matcher.consume_tokens(vocabulary.encode(reply_prefix))
        # A pattern's free-text section is closed early, to leave tokens for the rest.
        self._close_at_token_count = params.max_tokens * 3 // 4
        self.tokens: list[int] = []
        self._draws: list[Draw] = []  # Another thread may read it while `accept` runs.
        self._token_logprobs: list[TokenLogprob] = []
        self.finished = False
        self._reported_token_count = 0
        # A word's tokens depend on the space before it, and a reply often joins the lines that it copies.
        texts = [form for text in params.predictions for form in (" " + " ".join(text.split()), text)]
        self._proposer = NgramProposer([vocabulary.encode(text) for text in texts])

    @property
    def text(self) -> str:
        return self._reply_prefix + self._vocabulary.decode(self.tokens, self.params.kept_special_ids)

    def limit_tokens(self, remaining_count: float) -> None:
        """Lower `max_tokens` to the context length that remains after the prompt."""
        max_tokens = int(max(1, min(self.params.max_tokens, remaining_count)))
        self.params = self.params._replace(max_tokens=max_tokens)

    def set_prompt(self, token_ids: Sequence[int] | np.ndarray) -> None:
        """The engine calls this before the first draw. The order of `token_ids` does not matter."""
        if self.params.repetition_penalty != 1:
            self._prompt_ids = np.unique(token_ids)

    def adjust_logits(self, logits: Tensor) -> Tensor:
        return apply_penalties(logits, self.params, self._prompt_ids, self.tokens)

    def propose_draft(self, ids: np.ndarray, max_length: int) -> list[int]:
        """Return tokens that may follow `ids`, the prompt and the reply so far, or [] unless greedy."""
        max_length = min(max_length, self.params.max_tokens - len(self.tokens) - 1)
        # A draft's rows are drawn together, so their penalties would omit the draft's own tokens.
        if self.params.temperature or self.params.has_penalties or max_length <= 0:
            return []
        return self._proposer.propose_draft(ids, max_length)

    def verify_draft(self, draft: list[int], draws: Sequence[Draw], logits: Tensor) -> list[int]:
        """Accept draws for as long as the appended tokens equal `draft`, and return those tokens.

        `draws[i]` and `logits[i]` follow the first `i` tokens of `draft`.
        """
        added: list[int] = []
        while not self.finished and added == draft[: len(added)]:
            added += self.accept(draws[len(added)], logits[len(added)])
        return added

    def take(self, logits: Tensor) -> list[int]:
        """Sample, accept and report the next token from one row of logits. Return the appended tokens."""
        (draw,) = draw_tokens([self], logits[None])
        added = self.accept(draw, logits)
        self.report_text()
        return added

    def accept(self, draw: Draw, logits: Tensor) -> list[int]:
        """Append `draw`, or a token that the grammar allows, and any forced tokens. Return them."""
        require_finite([draw.logprob])
        count, stops, end_token_ids = len(self.tokens), self.params.stop, self._vocabulary.end_token_ids
        if self._matcher is None:
            self.tokens.append(draw.token)
            self._draws.append(draw)
            text = self.text if stops else ""
            is_full = len(self.tokens) >= self.params.max_tokens
            self.finished = draw.token in end_token_ids or is_full or any(stop in text for stop in stops)
            return self.tokens[count:]
        should_close = draw.token in end_token_ids or count >= self._close_at_token_count
        if should_close and (closer := self._find_closer()):
            self._extend(closer)
        else:
            token = self._resample_if_masked(draw.token, logits)
            # A difference of log-probabilities equals the difference of their logits.
            logit_difference = 0 if token == draw.token else float(logits[token].float() - logits[draw.token])
            self._extend([token], draw.logprob + logit_difference, draw.top_logprobs)
        forced_limit = self.params.max_tokens - len(self.tokens) if self.params.verbatim else None
        self._extend(self._matcher.compute_ff_tokens()[:forced_limit])
        if self.params.schema:  # A number is valid before its last digit, and a string may never end.
            self.finished = self._matcher.is_stopped() or len(self.tokens) >= self.params.max_tokens
        else:
            self.finished = self._matcher.is_accepting()
        return self.tokens[count:]

    def report_text(self) -> None:
        """Call `on_text` with the reply so far, if it has grown."""
        if self.params.on_text and len(self.tokens) > self._reported_token_count:
            self._reported_token_count = len(self.tokens)
            if self.params.on_logprobs:
                self.params.on_logprobs(self._describe_new_tokens())
            # A multi-byte character may be incomplete.
            self.params.on_text(self.params.trim_text(self.text).rstrip("\ufffd"))

    def _describe_new_tokens(self) -> list[TokenLogprob]:
        """Extend `_token_logprobs`. This runs on the caller's thread, so that it delays no forward pass."""
        if self.params.top_logprobs is None:
            return []
        entries = [
            self._vocabulary.describe_token(*draw) for draw in self._draws[len(self._token_logprobs) :]
        ]
        self._token_logprobs += entries
        return entries

    def build_generation(self, prompt_token_count: int) -> Generation:
        params, text = self.params, self.text
        token_count = sum(token not in self._vocabulary.end_token_ids for token in self.tokens)
        if self._matcher:  # A grammar decides where its reply ends, even past a stop string.
            is_complete = not params.schema or self._matcher.is_stopped()
        else:
            is_complete = token_count < params.max_tokens or any(stop in text for stop in params.stop)
            text = params.trim_text(text, params.include_stop)
        self._describe_new_tokens()
        return Generation(
            text=text if params.verbatim else text.strip(),
            finish_reason="stop" if is_complete else "length",
            prompt_token_count=prompt_token_count,
            token_count=token_count,
            token_ids=tuple(self.tokens),
            tokens=tuple(self._vocabulary.decode([token]) for token in self.tokens),
            logprobs=tuple(draw.logprob for draw in self._draws),
            token_logprobs=tuple(self._token_logprobs),
        )

    def _extend(self, tokens: list[int], logprob: float = 0, top_logprobs: _TopLogprobs = ()) -> None:
        """The defaults are for forced tokens, which have no logits."""
        assert self._matcher is not None
        if tokens and not self._matcher.consume_tokens(tokens):
            raise ModelError(
                f"the reply cannot be constrained by its pattern: {self._matcher.get_error():.200}"
            )
        self.tokens += tokens
        self._draws += [Draw(token, logprob, top_logprobs) for token in tokens]

    def _find_closer(self) -> list[int] | None:
        assert self._matcher is not None
        for tokens in map(self._vocabulary.encode, self.params.closers):
            if self._matcher.validate_tokens(tokens) == len(tokens):
                self._close_at_token_count = self.params.max_tokens
                return tokens
        return None

    def _resample_if_masked(self, token: int, logits: Tensor) -> int:
        """Resampling under the mask, only after a rejection, yields the masked distribution.

        A truncated distribution is always resampled, because the mask must precede the truncation.
        """
        assert self._matcher is not None
        size = min(self._vocabulary.size, len(logits))  # A head is often padded past the vocabulary.
        if not self.params.truncates_distribution and token < size and self._matcher.validate_tokens([token]):
            return token
        allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)
        masked = logits[:size].masked_fill(allowed[:size].to(logits.device) == 0, -torch.inf)
        return draw_tokens([self], masked[None])[0].token


def draw_tokens(samplers: Sequence[Sampler], logits: Tensor) -> list[Draw]:
    """Sample a token for each sampler from its row of `logits`, with one host synchronization."""
    logprobs = logits.log_softmax(1, dtype=torch.float32)
    scores = logprobs
    if adjusted := [(row, sampler) for row, sampler in enumerate(samplers) if sampler.adjusts_logits]:
        scores = logprobs.clone()
        for row, sampler in adjusted:
            scores[row] = sampler.adjust_logits(logits[row])
    chosen, tokens = scores.max(1, keepdim=True)
    if sampled := [(row, sampler) for row, sampler in enumerate(samplers) if sampler.params.temperature]:
        rows = upload([row for row, _ in sampled], logits.device)
        settings = [(sampler.params.temperature, sampler.random.random()) for _, sampler in sampled]
        temperatures, uniforms = upload(settings, logits.device, torch.float32).split(1, dim=1)
        probabilities = (scores[rows] / temperatures).softmax(1)
        if any(sampler.params.truncates_distribution for _, sampler in sampled):
            probabilities = _truncate_distributions(probabilities, [sampler.params for _, sampler in sampled])
        # Inverse transform sampling. 1 - u is never 0, so no masked token is drawn.
        cumulative = probabilities.cumsum(1)
        tokens[rows] = torch.searchsorted(cumulative, cumulative[:, -1:] * (1 - uniforms)).clamp(
            max=logits.shape[1] - 1
        )
    if sampled or adjusted:
        chosen = logprobs.gather(1, tokens)
    columns = [tokens, chosen]
    if top_count := min(max(sampler.top_logprob_count for sampler in samplers), logits.shape[1]):
        values, indices = logprobs.topk(top_count)
        columns.append(torch.stack([indices, values], 2).flatten(1))
    draws = []
    for sampler, (token, logprob, *top) in zip(samplers, torch.cat(columns, 1).tolist(), strict=True):
        top_logprobs = list(zip(map(int, top[::2]), top[1::2], strict=True))
        draws.append(Draw(int(token), logprob, top_logprobs[: sampler.top_logprob_count]))
    return draws


def _truncate_distributions(probabilities: Tensor, all_params: Sequence[SamplingParams]) -> Tensor:
    """Zero the tokens outside `min_p`, `top_k` and then `top_p`, in vLLM's order. At least one is kept."""
    size = probabilities.shape[1]
    # A `top_p` above 1 keeps every token, whatever the rounding of their sum.
    settings = [(p.min_p, min(p.top_k or size, size) - 1, p.top_p if p.top_p < 1 else 2) for p in all_params]
    min_ps, last_ranks, top_ps = upload(settings, probabilities.device, torch.float32).split(1, dim=1)
    ordered, indices = probabilities.sort(1, descending=True)
    if any(params.min_p or params.top_k for params in all_params):
        thresholds = torch.maximum(min_ps * ordered[:, :1], ordered.gather(1, last_ranks.long()))
        ordered.masked_fill_(ordered < thresholds, 0)
    cumulative = ordered.cumsum(1)
    ordered[:, 1:].masked_fill_(cumulative[:, :-1] >= top_ps * cumulative[:, -1:], 0)
    return probabilities.scatter(1, indices, ordered)
