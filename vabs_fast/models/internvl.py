"""InternVL3: a view is a grid of square tiles and a thumbnail, each with its own class token."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.got_ocr2.image_processing_got_ocr2 import get_optimal_tiled_canvas

from vabs_fast.models.base import Architecture, Layout, Size, group_merge_blocks
from vabs_fast.models.layers import Block, build_mlp
from vabs_fast.models.weights import Weights


class InternVL(Architecture):
    @classmethod
    def supports_config(cls, config: Any) -> bool:
        features = config.vision_feature_layer, config.vision_feature_select_strategy
        return features == (-1, "default") and config.vision_config.use_absolute_position_embeddings

    def __init__(self, model: Any, processor: Any, weights: Weights) -> None:
        super().__init__(model, processor, weights)
        vision_model, projector = model.model.vision_tower, model.model.multi_modal_projector
        self._side, self._patch = vision_model.config.image_size[0], vision_model.config.patch_size[0]
        self._merge = round(1 / model.config.downsample_ratio)
        self._tile_tokens, self._max_tiles = processor.image_seq_length, processor.image_processor.max_patches
        self._delimiters = processor.start_image_token, processor.image_token, processor.end_image_token
        self.native_budget = (self._max_tiles + 1) * self._tile_tokens
        self.default_budget = min(7 * self._tile_tokens, self.native_budget)  # 3 x 2 tiles and the thumbnail

        precise_weights = weights.select_model_precision()
        self._embed = precise_weights.build_linear(vision_model.embeddings.patch_embeddings.projection)
        self._class_token = weights.convert_tensor(vision_model.embeddings.cls_token)
        self._positions = weights.convert_tensor(vision_model.embeddings.position_embeddings[0])
        self._blocks = [_build_block(layer, weights) for layer in vision_model.encoder.layer]
        self._norm = (
            None
            if isinstance(vision_model.layernorm, nn.Identity)
            else weights.build_norm(vision_model.layernorm)
        )
        self._merged_norm = weights.build_norm(projector.layer_norm)
        self._project = build_mlp(precise_weights, projector.linear_1, projector.act, projector.linear_2)

    def compute_layout(self, size: Size, budget: int | None) -> Layout:
        # The grid search is quadratic in the limit, and the model was trained up to `_max_tiles`.
        max_tile_count = (
            self._max_tiles
            if budget is None
            else min(max(1, budget // self._tile_tokens - 1), self._max_tiles)
        )
        columns, rows = get_optimal_tiled_canvas(size[::-1], (self._side, self._side), 1, max_tile_count)
        tiles = rows * columns
        if tiles > 1:
            tiles += 1  # the thumbnail
        start, token, end = self._delimiters
        text = start + token * (tiles * self._tile_tokens) + end
        return self.build_tiled_layout(text, (rows * self._side, columns * self._side), self._side)

    def extract_patches(self, pixels: Tensor, boxes: Tensor, layout: Layout) -> Tensor:
        return self.crop_tiles(pixels, boxes, layout.size, self._patch, self._side)

    def encode_image(self, tiles: Tensor, size: Size) -> Tensor:
        tile_count, side_count = len(tiles), self._side // self._patch
        x = self._embed(tiles.flatten(0, 1)).unflatten(0, (tile_count, -1))
        x = torch.cat([self._class_token.expand(tile_count, -1, -1), x], 1)
        x, residual = self.run_tile_blocks(self._blocks, x, self._positions)
        x = x + residual if self._norm is None else self._norm(x, residual)
        grid = x.unflatten(0, (tile_count, -1))[:, 1:].unflatten(1, (side_count, side_count))
        merged = group_merge_blocks(grid, self._merge).flatten(2).flatten(0, 1)
        return self._project(self._merged_norm(merged))[:, None]


def _build_block(layer: Any, weights: Weights) -> Block:
    attention, mlp = layer.attention, layer.mlp
    qkv = weights.build_fused_linears(attention.q_proj, attention.k_proj, attention.v_proj)
    # The large vision encoders normalize q and k across all heads.
    norms = [
        n if isinstance(n, nn.Identity) else weights.build_norm(n)
        for n in (attention.q_norm, attention.k_norm)
    ]

    def compute_normalized_qkv(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = qkv(x)
        return norms[0](q), norms[1](k), v

    return Block(
        norm1=weights.build_norm(layer.layernorm_before),
        qkv=compute_normalized_qkv,
        head_dim=attention.head_dim,
        out=weights.build_linear(attention.projection_layer, scale=layer.lambda_1),
        norm2=weights.build_norm(layer.layernorm_after),
        mlp=build_mlp(weights, mlp.fc1, mlp.activation_fn, mlp.fc2, scale=layer.lambda_2),
    )
