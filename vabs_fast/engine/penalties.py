"""Logit bias and the repetition, frequency and presence penalties, as OpenAI and vLLM define them."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from vabs_fast.backends.base import SamplingParams
from vabs_fast.ops.dispatch import upload


def apply_penalties(
    logits: Tensor, params: SamplingParams, prompt_ids: np.ndarray, reply_ids: Sequence[int]
) -> Tensor:
    """Return one row of `logits` in float32, after the bias and then each penalty, which is vLLM's order."""
    scores, device = logits.to(torch.float32, copy=True), logits.device
    generated_ids, counts = np.unique(np.array(reply_ids, np.int64), return_counts=True)

    def add_offsets(ids: np.ndarray, offsets: np.ndarray) -> None:
        has_logit = ids < len(scores)  # The head may have no row for an input-only token, such as an image's.
        scores.index_add_(0, upload(ids[has_logit], device), upload(offsets[has_logit], device, scores.dtype))

    if params.logit_bias:
        add_offsets(*map(np.array, zip(*params.logit_bias, strict=True)))
    if (penalty := params.repetition_penalty) != 1:
        seen_ids = np.union1d(prompt_ids, generated_ids)
        indices = upload(seen_ids[seen_ids < len(scores)], device)
        seen = scores[indices]
        scores[indices] = torch.where(seen > 0, seen / penalty, seen * penalty)
    if params.frequency_penalty or params.presence_penalty:
        add_offsets(generated_ids, -params.frequency_penalty * counts - params.presence_penalty)
    return scores
