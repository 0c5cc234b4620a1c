"""Qwen3-VL: interpolated position embeddings, and deepstack features from intermediate layers."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vabs_fast.models.base import Size, group_merge_blocks
from vabs_fast.models.layers import build_mlp
from vabs_fast.models.qwen import QwenArchitecture
from vabs_fast.models.weights import Weights
from vabs_fast.ops.attention import Segments


class Qwen3VL(QwenArchitecture):
    def __init__(self, model: Any, processor: Any, weights: Weights) -> None:
        super().__init__(model, processor, weights)
        vision_model = model.model.visual
        # Frequencies are interleaved (time, row, column) until the row and column sections are full.
        self.rope_axes = [i % 3 if i < 3 * self.sections[i % 3] else 0 for i in range(sum(self.sections))]

        table = weights.convert_tensor(vision_model.pos_embed.weight).float()
        side = math.isqrt(len(table))
        self._positions = table.view(1, side, side, -1).permute(0, 3, 1, 2)
        self._blocks = [
            self.build_block(layer, weights, _build_vision_mlp(layer.mlp, weights))
            for layer in vision_model.blocks
        ]
        self._merger = _build_merger(vision_model.merger, weights.select_model_precision())
        deepstack = zip(
            vision_model.config.deepstack_visual_indexes, vision_model.deepstack_merger_list, strict=True
        )
        self._deepstack = {index: _build_merger(merger, weights) for index, merger in deepstack}
        self.feature_layers = 1 + len(self._deepstack)

    def encode_image(self, tiles: Tensor, size: Size) -> Tensor:
        view_count, length, _ = tiles.shape
        grid = [side // self.patch for side in size]
        positions = F.interpolate(self._positions, grid, mode="bilinear", align_corners=True)
        positions = group_merge_blocks(positions[0].permute(1, 2, 0), self.merge).flatten(0, 1)
        x, residual = self.embed(tiles.flatten(0, 1)), positions.to(tiles.dtype).repeat(view_count, 1)

        rope = self.compute_rope(self.compute_angles(size), view_count)
        attention = self.build_attention(Segments.equal(view_count, length, tiles.device))
        deepstack = []
        for index, block in enumerate(self._blocks):
            x, residual = block(x, residual, attention, rope)
            if index in self._deepstack:
                deepstack.append(self._deepstack[index](x + residual))
        return torch.stack([self._merger(x + residual), *deepstack], 1)


def _build_vision_mlp(module: Any, weights: Weights) -> Callable[[Tensor], Tensor]:
    return build_mlp(weights, module.linear_fc1, module.act_fn, module.linear_fc2)


def _build_merger(module: Any, weights: Weights) -> Callable[[Tensor], Tensor]:
    norm, mlp, width = weights.build_norm(module.norm), _build_vision_mlp(module, weights), module.hidden_size
    # The norm's width is that of a patch or of a merged token, depending on the merger.
    return lambda x: mlp(norm(x.reshape(-1, len(norm.weight))).reshape(-1, width))
