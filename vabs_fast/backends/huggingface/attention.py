"""Reads attention maps out of a transformers model, through its registry of attention functions."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from vabs_fast.backends.base import AttentionHead
from vabs_fast.backends.huggingface.prompts import Inputs, PromptProcessor
from vabs_fast.ops.dispatch import upload

type AttentionHook = Callable[[int, Tensor, Tensor, Tensor | None, float], None]
"""Receives a layer's index, its (batch, heads, tokens, dim) queries and keys, its mask and its scale."""

_HOOKED_SDPA = "hooked_sdpa"
_hook: ContextVar[AttentionHook] = ContextVar("attention_hook")


def _run_hooked_sdpa(module: Any, q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Any:
    mask = args[0] if args else kwargs.get("attention_mask")
    _hook.get()(module.layer_idx, q, k, mask, kwargs.get("scaling") or q.shape[3] ** -0.5)
    return AttentionInterface()["sdpa"](module, q, k, v, *args, **kwargs)


AttentionInterface.register(_HOOKED_SDPA, _run_hooked_sdpa)
AttentionMaskInterface.register(_HOOKED_SDPA, AttentionMaskInterface()["sdpa"])


def supports_attention_hook(model: Any) -> bool:
    return model.get_decoder().config._attn_implementation == "sdpa"


@contextmanager
def hook_attention(model: Any, hook: AttentionHook) -> Iterator[None]:
    """Call `hook` before each attention of the language model, whose result is unchanged."""
    config, token = model.get_decoder().config, _hook.set(hook)
    config._attn_implementation = _HOOKED_SDPA
    try:
        yield
    finally:
        config._attn_implementation = "sdpa"
        _hook.reset(token)


class AttentionRecorder:
    """Multiplies a few queries of each row by the keys, so that no full attention matrix is stored."""

    def __init__(
        self, heads: Sequence[AttentionHead], tokens: Sequence[Sequence[int]], past_length: int
    ) -> None:
        """`tokens` has each row's query indices, relative to `past_length`."""
        self._heads, self._tokens, self._past_length = heads, tokens, past_length
        self._weights: dict[AttentionHead, Tensor] = {}

    def __call__(self, layer: int, q: Tensor, k: Tensor, mask: Tensor | None, scale: float) -> None:
        layer_heads = [head for head_layer, head in self._heads if head_layer == layer]
        if not layer_heads:
            return
        heads, means = upload(layer_heads, q.device), []
        key_heads = heads // (q.shape[1] // k.shape[1])
        dropped_key_count = (
            self._past_length + q.shape[2] - k.shape[2]
        )  # the keys that have left a sliding window
        key_positions = torch.arange(k.shape[2], device=q.device) + dropped_key_count
        for row, tokens in enumerate(upload(each, q.device) for each in self._tokens):
            scores = q[row, heads[:, None], tokens].float() @ k[row, key_heads].float().mT * scale
            if mask is None:
                is_visible = key_positions <= self._past_length + tokens[:, None]
            else:
                is_visible = mask.expand(len(q), -1, -1, -1)[row, 0, tokens]
            means.append(scores.masked_fill(~is_visible, -math.inf).softmax(2).mean(1))
        weights = F.pad(torch.stack(means, 1), (dropped_key_count, 0))
        self._weights.update(zip(((layer, head) for head in layer_heads), weights, strict=True))

    def get_maps(self, cells: np.ndarray) -> Tensor:
        """Return (batch, heads, rows, columns), given each cell's token index in `cells`."""
        weights = torch.stack([self._weights[head] for head in self._heads], 1)
        return weights[:, :, upload(cells, weights.device)]


def find_cells(inputs: Inputs, image_token: int | None) -> np.ndarray | None:
    """Return the (rows, columns) token indices of one view, or None if its tokens are not one grid."""
    if "image_grid_thw" in inputs:
        height, width = inputs["image_grid_thw"][-1, 1:].tolist()
    elif "image_position_ids" in inputs:  # Each patch has its column and its row.
        width, height = (inputs["image_position_ids"][-1].amax(0) + 1).tolist()
    elif (pixels := _get_single_image(inputs)) is not None:
        height, width = pixels.shape[1:]
    else:
        return None
    visual_indices = np.flatnonzero(inputs["input_ids"][0].numpy() == image_token)
    rows = round(math.sqrt(len(visual_indices) * height / width))
    if not rows or rows * rows * width != len(visual_indices) * height or len(visual_indices) % rows:
        return None
    return visual_indices.reshape(rows, -1)


def has_token_grid(prompts: PromptProcessor, image_token: int | None) -> bool:
    """Return whether a large, wide image becomes one grid of tokens, with no cropping or padding."""
    image = Image.new("RGB", (1400, 700), "white")
    image.paste("black", (0, 0, image.width // 4, image.height))
    inputs = prompts.process_image(image)
    if find_cells(inputs, image_token) is None:
        return False
    if (pixels := _get_single_image(inputs)) is None:
        return True
    # The black quarter must still be the left quarter of every row.
    is_dark = pixels[0] < (pixels[0].min() + pixels[0].max()) / 2
    return bool(((is_dark.float().mean(1) - 0.25).abs() < 0.05).all())


def _get_single_image(inputs: Inputs) -> Tensor | None:
    """Return the (3, height, width) pixels, or None if the processor made tiles or patches."""
    pixels = inputs.get("pixel_values")
    is_one_image = isinstance(pixels, Tensor) and pixels.ndim == 4 and pixels.shape[:2] == (1, 3)
    return inputs["pixel_values"][0] if is_one_image else None
