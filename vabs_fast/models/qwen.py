"""The base of the Qwen-VL models: dynamic resolution, 2D RoPE in the vision encoder, and M-RoPE."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from vabs_fast.models.base import Architecture, Layout, Size, group_merge_blocks
from vabs_fast.models.layers import Block, Rope
from vabs_fast.models.weights import Weights

_MAX_ASPECT = 200  # The stock processor rejects a larger aspect ratio.


class QwenArchitecture(Architecture):
    def __init__(self, model: Any, processor: Any, weights: Weights) -> None:
        super().__init__(model, processor, weights)
        vision_model, limits = model.model.visual, processor.image_processor.size
        self.patch, self.merge = vision_model.config.patch_size, vision_model.config.spatial_merge_size
        self._token_side = self.patch * self.merge  # in pixels
        # A script may assign these two attributes, which override `size`.
        self._min_pixels = getattr(processor.image_processor, "min_pixels", None) or limits["shortest_edge"]
        self._max_pixels = getattr(processor.image_processor, "max_pixels", None) or limits["longest_edge"]
        self.native_budget = self._max_pixels // self._token_side**2
        self.default_budget = min(1024, self.native_budget)
        self.sections: list[int] = model.get_decoder().rotary_emb.mrope_section

        # An image is repeated in every frame of the 3D patch, so the frames' weights can be summed.
        convolution = vision_model.patch_embed.proj
        self.embed = weights.select_model_precision().pack_matrix(
            convolution.weight.float().sum(2).flatten(1), convolution.bias
        )
        count = vision_model.blocks[0].attn.head_dim // 4
        frequencies = 1 / vision_model.config.rope_parameters["rope_theta"] ** (torch.arange(count) / count)
        self._frequencies = frequencies.to(self.precision.device)

    def compute_layout(self, size: Size, budget: int | None) -> Layout:
        width, height = (max(side, math.ceil(max(size) / _MAX_ASPECT)) for side in size)
        max_pixels = self._max_pixels if budget is None else budget * self._token_side**2
        resized = smart_resize(height, width, self._token_side, min(self._min_pixels, max_pixels), max_pixels)
        rows, columns = (side // self._token_side for side in resized)
        if budget is not None and rows * columns > budget:  # The short side was rounded up.
            short_side = min(rows, columns, math.isqrt(budget))
            rows, columns = (
                (short_side, budget // short_side) if rows < columns else (budget // short_side, short_side)
            )
        indices = np.arange(rows * columns)
        positions = np.stack([0 * indices, indices // columns, indices % columns], 1)
        pixels = rows * self._token_side, columns * self._token_side
        ids, cells = [self.image_id] * len(indices), indices.reshape(rows, columns)
        return Layout(pixels, pixels, None, ids, indices, positions, max(rows, columns), cells)

    def extract_patches(self, pixels: Tensor, boxes: Tensor, layout: Layout) -> Tensor:
        return self.crop_normalized_patches(pixels, boxes, layout.size, self.patch, self.merge)

    def compute_angles(self, size: Size) -> Tensor:
        """Return (tokens, patches per token, head_dim / 2): half for the row, and half for the column."""
        axes = [torch.arange(side // self.patch, device=self._frequencies.device) for side in size]
        grid = torch.stack(torch.meshgrid(*axes, indexing="ij"), -1)
        return group_merge_blocks((grid[..., None] * self._frequencies).flatten(2), self.merge)

    @staticmethod
    def compute_rope(angles: Tensor, view_count: int) -> Rope:
        angles = angles.flatten(0, 1).repeat(view_count, 1)
        return angles.cos(), angles.sin()

    @staticmethod
    def build_block(layer: Any, weights: Weights, mlp: Callable[[Tensor], Tensor]) -> Block:
        qkv = weights.build_linear(layer.attn.qkv)
        return Block(
            norm1=weights.build_norm(layer.norm1),
            qkv=lambda x: qkv(x).chunk(3, dim=1),
            head_dim=layer.attn.head_dim,
            out=weights.build_linear(layer.attn.proj),
            norm2=weights.build_norm(layer.norm2),
            mlp=mlp,
        )
