"""The interface of an architecture: input resolution, patch extraction and the vision encoder."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL.Image import Resampling
from torch import Tensor

from vabs_fast.models.layers import Attention, Block
from vabs_fast.models.weights import Weights
from vabs_fast.ops.attention import Segments
from vabs_fast.ops.image import crop_patches

type Size = tuple[int, int]

RESIZE_FILTERS = {Resampling.BICUBIC: "bicubic", Resampling.LANCZOS: "lanczos"}


@dataclass(frozen=True)
class Layout:
    """A view's tokens in a prompt. The three sizes determine the other fields."""

    size: Size  # (height, width) after resizing
    tile: Size  # (height, width) of one attention region of the vision encoder
    intermediate_size: Size | None  # the size after the first resize, if the processor resizes twice
    ids: list[int] = field(compare=False)
    visual_indices: np.ndarray = field(compare=False)  # the indices of the visual tokens in `ids`
    positions: np.ndarray = field(compare=False)  # (tokens, 3), relative to the view's first position
    span: int = field(compare=False)  # the relative position of the token after the view
    cells: np.ndarray = field(compare=False)  # (rows, columns): each cell's index in `ids`


class Architecture(ABC):
    default_budget: int  # visual tokens per view
    native_budget: int  # the stock processor's maximum
    feature_layers = 1  # the embedding, and one for each deepstack layer
    rope_axes: list[int] | None = None  # See `Decoder`.

    def __init__(self, model: Any, processor: Any, weights: Weights) -> None:
        self.precision, self.tokenizer = weights.precision, processor.tokenizer
        self.image_id: int = model.config.image_token_id
        image_processor = processor.image_processor
        self._resample = image_processor.resample
        self._mean, self._std = tuple(image_processor.image_mean), tuple(image_processor.image_std)

    @property
    def filter(self) -> str:
        return RESIZE_FILTERS[self._resample]

    @classmethod
    def supports_config(cls, config: Any) -> bool:
        """Return False for a variant that must use the Transformers engine."""
        return True

    @abstractmethod
    def compute_layout(self, size: Size, budget: int | None) -> Layout:
        """Return the layout for `size` (width, height). If `budget` is None, match the stock processor."""

    @abstractmethod
    def extract_patches(self, pixels: Tensor, boxes: Tensor, layout: Layout) -> Tensor:
        """Return the vision encoder's input for `boxes`, as (tiles, patches, values)."""

    @abstractmethod
    def encode_image(self, tiles: Tensor, size: Size) -> Tensor:
        """Return (visual tokens, feature layers, width) for tiles of `size`, with no host synchronization."""

    def crop_normalized_patches(
        self, pixels: Tensor, boxes: Tensor, size: Size, patch: int, merge: int
    ) -> Tensor:
        dtype = self.precision.dtype
        return crop_patches(
            pixels,
            boxes,
            size,
            patch=patch,
            merge=merge,
            filter=self.filter,
            mean=self._mean,
            std=self._std,
            dtype=dtype,
        )

    def crop_tiles(self, pixels: Tensor, boxes: Tensor, size: Size, patch: int, side: int) -> Tensor:
        """Return square tiles in row-major order, followed by a thumbnail if there are several."""
        side_count = side // patch
        tiles = self.crop_normalized_patches(pixels, boxes, size, patch, side_count).unflatten(
            1, (-1, side_count**2)
        )
        if tiles.shape[1] > 1:
            tiles = torch.cat(
                [tiles, self.crop_normalized_patches(pixels, boxes, (side, side), patch, 1)[:, None]], 1
            )
        return tiles.flatten(0, 1)

    def build_tiled_layout(
        self, text: str, size: Size, side: int, intermediate_size: Size | None = None
    ) -> Layout:
        """Return the layout of square tiles whose placeholder is `text`, with 1D positions."""
        ids = self.tokenizer(text, add_special_tokens=False).input_ids
        positions = np.arange(len(ids))[:, None].repeat(3, 1)
        visual_indices = np.flatnonzero(np.equal(ids, self.image_id))
        rows, columns = size[0] // side, size[1] // side
        tile_count = rows * columns
        thumbnail_count = 1 if tile_count > 1 else 0
        side_count = math.isqrt(len(visual_indices) // (tile_count + thumbnail_count))
        # The thumbnail duplicates the tiles' content, so it has no cells.
        by_tile = visual_indices[: tile_count * side_count**2].reshape(rows, columns, side_count, side_count)
        cells = by_tile.swapaxes(1, 2).reshape(rows * side_count, columns * side_count)
        return Layout(size, (side, side), intermediate_size, ids, visual_indices, positions, len(ids), cells)

    def build_attention(self, segments: Segments) -> Attention:
        return lambda q, k, v: self.precision.attend_in_tower(q, k, v, segments)

    def run_tile_blocks(
        self, blocks: Sequence[Block], patches: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Run `blocks` with full attention within each tile, and learned position embeddings."""
        count, length, _ = patches.shape
        attention = self.build_attention(Segments.equal(count, length, patches.device))
        x, residual = patches.flatten(0, 1), positions.repeat(count, 1)
        for block in blocks:
            x, residual = block(x, residual, attention)
        return x, residual


def group_merge_blocks(grid: Tensor, merge: int) -> Tensor:
    """Reshape (..., rows, columns, C) to (..., blocks, merge * merge, C), the patch merger's order."""
    blocks = grid.unflatten(-2, (-1, merge)).unflatten(-4, (-1, merge)).transpose(-4, -3)
    return blocks.flatten(-5, -4).flatten(-3, -2)
