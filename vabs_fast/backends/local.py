"""Computes scores, choices and text from a local model's next-token distribution."""

import functools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor

from vabs_fast.backends.base import (
    AttentionHead,
    Generation,
    Prompt,
    SamplingParams,
    ScoringRule,
    View,
    require_finite,
)
from vabs_fast.backends.box_format import BoxFormat
from vabs_fast.engine.chat_template import (
    THINK_CLOSER,
    build_plain_tokenizer,
    get_spelling_token_ids,
    opens_think_block,
)
from vabs_fast.engine.sampler import MAX_PATTERN_OVERRUN, Sampler, Vocabulary
from vabs_fast.engine.tool_calls import ToolCallParser
from vabs_fast.errors import InputError, ModelError
from vabs_fast.ops import positive_logprob
from vabs_fast.ops.dispatch import upload
from vabs_fast.utils.profiling import Usage


class Engine(Protocol):
    """Runs prompts through a model, for any number of threads at once."""

    device: torch.device
    usage: Usage
    tokenizer: Any
    description: str
    opening: str  # the chat template's text up to the model's reply
    end_token_ids: Collection[int]
    head: Tensor | None  # the output matrix, if `prefill` returns hidden states
    heads: Sequence[AttentionHead]  # those that `prefill_with_attention` can read

    def prefill(self, prompts: Sequence[Prompt]) -> Tensor:
        """Return each prompt's last hidden state, or its logits if `head` is None."""

    def prefill_with_attention(
        self, prompts: Sequence[Prompt], phrases: Sequence[str], heads: Sequence[AttentionHead]
    ) -> tuple[Tensor, list[Tensor]]:
        """Return `prefill`'s result, and the maps of `InspectableBackend.score_with_attention`."""

    def prefill_continuations(
        self, prompts: Sequence[Prompt], continuations: Sequence[list[int]]
    ) -> Iterator[Tensor]:
        """Yield the (tokens, vocabulary) logits that predict each non-empty continuation of its prompt."""

    def decode(self, prompts: Sequence[Prompt], samplers: Sequence[Sampler]) -> list[int]:
        """Feed each sampler its logits until it has finished. Return each prompt's token count."""

    def count_remaining_tokens(self, prompt: Prompt) -> float: ...

    def get_resolution(self, view: View) -> tuple[int, int]: ...

    def clear(self) -> None: ...


class LocalBackend:
    supports_reply_prefix = True

    def __init__(
        self,
        engine: Engine,
        name: str,
        fingerprint: str,
        box_format: BoxFormat | None = None,
        tool_call_parser: ToolCallParser | None = None,
    ) -> None:
        self.tool_call_parser = tool_call_parser
        self.engine, self.name, self.fingerprint = engine, name, fingerprint
        self.box_format, self.box_scale = box_format, box_format.scale if box_format else None
        self.device, self.usage, self.heads = engine.device, engine.usage, engine.heads
        self._get_token_ids = functools.lru_cache(256)(
            functools.partial(_upload_token_ids, engine.tokenizer, engine.device)
        )
        self._vocabulary = Vocabulary(engine.tokenizer, engine.end_token_ids)
        self._think_closer = ""
        self._supports_scoring = True

    @torch.inference_mode()
    def detect_thinking(self) -> None:
        """Run one Yes/No prompt, to detect whether the model opens a think block before it answers."""
        if opens_think_block(self.engine.opening):
            self._think_closer = THINK_CLOSER
        logits = self._compute_probe_logits()
        if (
            not self._think_closer
            and self.engine.tokenizer.decode([int(logits.argmax())]).strip() == "<think>"
        ):
            self._think_closer = "<think>\n\n</think>\n\n"
            logits = self._compute_probe_logits()
        answers = get_spelling_token_ids(self.engine.tokenizer, ("Yes", "No"))
        # Relative to the most probable token, so that a model that is only uncertain passes.
        self._supports_scoring = not logits[answers].logsumexp(0) - logits.max() < math.log(1e-3)

    def _compute_probe_logits(self) -> Tensor:
        (state,) = self._prefill([Prompt(("Is snow white? Answer Yes or No.",))])
        return (state if self.engine.head is None else self.engine.head @ state).float().cpu()

    def _close_thinking(self, prompt: Prompt) -> Prompt:
        """Close the model's think block, so that the next token starts the answer."""
        separator = (
            " "
            if prompt.reply_prefix and not (self.engine.opening + self._think_closer)[-1:].isspace()
            else ""
        )
        reply_prefix = self._think_closer + separator + prompt.reply_prefix
        return replace(prompt, reply_prefix=reply_prefix, disables_thinking=prompt.verbatim)

    def _prefill(self, prompts: Sequence[Prompt]) -> Tensor:
        return self.engine.prefill([self._close_thinking(prompt) for prompt in prompts])

    def describe(self) -> str:
        return f"{self.name} on {self.device.type}, {self.engine.description}"

    def get_resolution(self, view: View) -> tuple[int, int]:
        return self.engine.get_resolution(view)

    def clear_cache(self) -> None:
        self.engine.clear()

    @torch.inference_mode()
    def score(self, prompts: Sequence[Prompt], rule: ScoringRule) -> Tensor:
        score = self._build_scorer(rule)
        if not prompts:
            return torch.empty(0, dtype=torch.float32, device=self.device)
        return score(self._prefill(prompts))

    @torch.inference_mode()
    def score_with_attention(
        self,
        prompts: Sequence[Prompt],
        phrases: Sequence[str],
        heads: Sequence[AttentionHead],
        rule: ScoringRule,
    ) -> tuple[Tensor, list[Tensor]]:
        score = self._build_scorer(rule)
        states, maps = self.engine.prefill_with_attention(
            [self._close_thinking(prompt) for prompt in prompts], phrases, heads
        )
        return score(states), maps

    def _build_scorer(self, rule: ScoringRule) -> Callable[[Tensor], Tensor]:
        """Return a function from hidden states to scores. `rule` is validated before any forward pass."""
        if not self._supports_scoring:
            raise ModelError(
                f"{self.name} gives Yes and No almost no probability as its first word, even with its "
                "thinking closed, so it cannot score: use an instruction-tuned model"
            )
        positive = self._get_token_ids(rule.positive)
        negative = self._get_token_ids(rule.negative) if rule.reduction == "log_odds" else None
        head, sum_logs = self.engine.head, rule.reduction == "sum_logs"

        def score(states: Tensor) -> Tensor:
            self.usage.scores += len(states)
            return positive_logprob(states, positive, weight=head, negative=negative, sum_logs=sum_logs)

        return score

    @torch.inference_mode()
    def score_choices(self, prompts: Sequence[Prompt], choices: Sequence[str]) -> list[list[float]]:
        states = self._prefill(prompts)
        # Log-odds against the first choice need only the choices' rows of the head.
        token_id_sets = [self._get_token_ids((choice,)) for choice in choices]
        odds = [
            positive_logprob(states, s, weight=self.engine.head, negative=token_id_sets[0])
            for s in token_id_sets
        ]
        probabilities = torch.stack(odds, 1).softmax(1).tolist()
        require_finite(map(sum, probabilities))
        return probabilities

    @torch.inference_mode()
    def score_continuations(
        self, prompts: Sequence[Prompt], continuations: Sequence[str]
    ) -> list[tuple[float, bool]]:
        """Return each continuation's summed log-probability as the reply, and whether it is the greedy text.

        No end-of-sequence token is scored, so an empty continuation gives (0.0, True).
        """
        if len(prompts) != len(continuations):
            raise InputError(f"got {len(prompts)} prompts and {len(continuations)} continuations")
        token_ids = {
            index: self._tokenize_continuation(prompts[index], text)
            for index, text in enumerate(continuations)
            if text
        }
        all_logits = self.engine.prefill_continuations(
            [self._close_thinking(prompts[index]) for index in token_ids], list(token_ids.values())
        )
        scores = [(0.0, True)] * len(prompts)
        for (index, ids), logits in zip(token_ids.items(), all_logits, strict=True):
            targets = upload(ids, logits.device)
            logprob = logits.log_softmax(1, dtype=torch.float32).gather(1, targets[:, None]).sum()
            scores[index] = float(logprob), torch.equal(logits.argmax(1), targets)
        require_finite(logprob for logprob, _ in scores)
        return scores

    def _tokenize_continuation(self, prompt: Prompt, text: str) -> list[int]:
        # After a template that ends like "Assistant:", a reply starts with a space.
        if not (
            prompt.reply_prefix
            or (self.engine.opening + self._think_closer)[-1:].isspace()
            or text[0].isspace()
        ):
            text = " " + text
        return self._plain_tokenizer.encode(text, add_special_tokens=False).ids

    @functools.cached_property
    def _plain_tokenizer(self) -> Any:
        return build_plain_tokenizer(self.engine.tokenizer)

    @torch.inference_mode()
    def generate(
        self, prompts: Sequence[Prompt], sampling_params: Sequence[SamplingParams]
    ) -> list[Generation]:
        prompts = [
            prompt if params.allow_thinking else self._close_thinking(prompt)
            for prompt, params in zip(prompts, sampling_params, strict=True)
        ]
        samplers = list(map(self._create_sampler, prompts, sampling_params))
        prompt_token_counts = self.engine.decode(prompts, samplers) if prompts else []
        return list(map(Sampler.build_generation, samplers, prompt_token_counts))

    def _create_sampler(self, prompt: Prompt, params: SamplingParams) -> Sampler:
        is_thinking = params.allow_thinking and not prompt.verbatim and opens_think_block(self.engine.opening)
        sampler = Sampler(self._vocabulary, params, "<think>" if is_thinking else "")
        if not params.pattern:
            sampler.limit_tokens(self.count_remaining_tokens(prompt) + MAX_PATTERN_OVERRUN)
        return sampler

    def count_remaining_tokens(self, prompt: Prompt) -> float:
        return self.engine.count_remaining_tokens(prompt)


def _upload_token_ids(tokenizer: Any, device: torch.device, words: tuple[str, ...]) -> Tensor:
    ids = get_spelling_token_ids(tokenizer, words)
    if not ids:
        raise InputError(f"none of {', '.join(map(repr, words))} is a single token for this model")
    return upload(ids, device)
