"""SmolVLM and SmolVLM2: SigLIP on square tiles, then a pixel shuffle."""

import math
from typing import Any

import torch
from torch import Tensor
from transformers.models.idefics3.image_processing_idefics3 import get_resize_output_image_size

from vabs_fast.models.base import Architecture, Layout, Size, group_merge_blocks
from vabs_fast.models.layers import Block, build_clip_block, build_mlp
from vabs_fast.models.weights import Weights
from vabs_fast.ops.dispatch import upload
from vabs_fast.ops.image import crop_resize


class SmolVLM(Architecture):
    def __init__(self, model: Any, processor: Any, weights: Weights) -> None:
        super().__init__(model, processor, weights)
        vision_model, image_processor = model.model.vision_model, processor.image_processor
        self._side, self._patch = vision_model.config.image_size, vision_model.config.patch_size
        self._merge = model.config.scale_factor
        self._longest_edge = image_processor.size["longest_edge"] if image_processor.do_image_splitting else 0
        self.default_budget = self._tile_tokens = (self._side // self._patch // self._merge) ** 2
        self.native_budget = (math.ceil(self._longest_edge / self._side) ** 2 + 1) * self._tile_tokens

        precise_weights = weights.select_model_precision()
        self._embed = precise_weights.build_linear(vision_model.embeddings.patch_embedding)
        self._positions = weights.convert_tensor(vision_model.embeddings.position_embedding.weight)
        self._blocks = [_build_block(layer, weights) for layer in vision_model.encoder.layers]
        self._norm = weights.build_norm(vision_model.post_layernorm)
        self._project = precise_weights.build_linear(model.model.connector.modality_projection.proj)

    def compute_layout(self, size: Size, budget: int | None) -> Layout:
        delimiter, tile = "<fake_token_around_image>", "<image>" * self._tile_tokens
        thumbnail = f"{delimiter}<global-img>{tile}{delimiter}"
        shape = torch.empty(size[::-1], device="meta")
        for longest_edge in range(self._longest_edge, self._side, -self._side):
            first = get_resize_output_image_size(shape, longest_edge)
            rows, columns = self._compute_grid(*first)
            if budget is None or (rows * columns + 1) * self._tile_tokens <= budget:
                lines = [
                    [f"{delimiter}<row_{r + 1}_col_{c + 1}>{tile}" for c in range(columns)]
                    for r in range(rows)
                ]
                text = "".join("".join(line) + "\n" for line in lines) + "\n" + thumbnail
                return self.build_tiled_layout(
                    text, (rows * self._side, columns * self._side), self._side, first
                )
        return self.build_tiled_layout(thumbnail, (self._side, self._side), self._side)

    def _compute_grid(self, height: int, width: int) -> Size:
        """Round the long side up to whole tiles, then the short side at the same aspect ratio."""
        long_tile_count = math.ceil(max(height, width) / self._side)
        aspect = width / height
        short_side = (
            long_tile_count * self._side / aspect
            if width >= height
            else long_tile_count * self._side * aspect
        )
        tiles = max(1, math.ceil(int(short_side) / self._side))
        return (tiles, long_tile_count) if width >= height else (long_tile_count, tiles)

    def extract_patches(self, pixels: Tensor, boxes: Tensor, layout: Layout) -> Tensor:
        if layout.intermediate_size is None:
            return self.crop_tiles(pixels, boxes, layout.size, self._patch, self._side)
        # When tiling, the stock processor resizes twice, and makes the thumbnail from the result.
        first, second = (
            upload([(0, 0, w, h)], pixels.device) for h, w in (layout.intermediate_size, layout.size)
        )
        views = crop_resize(pixels, boxes, layout.intermediate_size, self.filter)
        canvases = (crop_resize(view, first, layout.size, self.filter)[0] for view in views)
        return torch.cat([self.crop_tiles(c, second, layout.size, self._patch, self._side) for c in canvases])

    def encode_image(self, tiles: Tensor, size: Size) -> Tensor:
        x = self._embed(tiles.flatten(0, 1)).unflatten(0, tiles.shape[:2])
        x = self._norm(*self.run_tile_blocks(self._blocks, x, self._positions))
        side_count = self._side // self._patch
        merged = group_merge_blocks(x.view(len(tiles), side_count, side_count, -1), self._merge)
        return self._project(merged.flatten(2).flatten(0, 1))[:, None]


def _build_block(layer: Any, weights: Weights) -> Block:
    mlp = layer.mlp
    return build_clip_block(weights, layer, build_mlp(weights, mlp.fc1, mlp.activation_fn, mlp.fc2))
