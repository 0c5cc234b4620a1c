"""Encodes a stock processor's pixel values on a native vision encoder, with a cache of tiles."""

import inspect
from collections import defaultdict
from itertools import batched
from typing import Any, NamedTuple

import torch
from cachetools import LRUCache
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.models.qwen3_vl.modeling_qwen3_vl import BaseModelOutputWithDeepstackFeatures

from vabs_fast.engine.cuda_graph import GraphCache
from vabs_fast.integrations.transformers.digests import compute_key
from vabs_fast.models.base import Architecture, Size
from vabs_fast.models.internvl import InternVL
from vabs_fast.models.qwen import QwenArchitecture

_CPU_BATCH_PATCHES, _GPU_BATCH_PATCHES = 1024, 32768


class _Tile(NamedTuple):
    pixels: Tensor  # (3, height, width), or Qwen's (patches, 3 * frames * patch * patch)
    size: Size


class ImageEncoder:
    """Not thread-safe."""

    def __init__(self, model: Any, architecture: Architecture, graphs: GraphCache, capacity: int) -> None:
        self._architecture, self._graphs = architecture, graphs
        self._dtype, self._device = model.dtype, model.device
        config = model.config.vision_config
        self._patch = _get_side(config.patch_size)
        self._tile_side = _get_side(getattr(config, "image_size", 0))
        self._cache: LRUCache[Any, Tensor] = LRUCache(capacity, len)  # bounded in tokens
        # Versions of transformers that encode images before `forward` return a list with an entry for each.
        self._splits_features = "mm_encoder_outputs" in inspect.signature(model.forward).parameters

    def clear_cache(self) -> None:
        self._cache.clear()

    def encode(self, arguments: dict[str, Any]) -> BaseModelOutputWithPooling | None:
        """Return what `get_image_features` does, or None if only the stock code supports `arguments`."""
        pixels = arguments["pixel_values"]
        if not (isinstance(pixels, Tensor) and pixels.is_floating_point() and pixels.device == self._device):
            return None
        if isinstance(self._architecture, QwenArchitecture):
            return self._encode_qwen(pixels, arguments.get("image_grid_thw"))
        if pixels.shape[-3:] != (3, self._tile_side, self._tile_side):
            return None
        if isinstance(self._architecture, InternVL):
            layer = arguments.get("vision_feature_layer")
            strategy = arguments.get("vision_feature_select_strategy")
            is_default = layer in (None, -1) and strategy in (None, "default") and pixels.ndim == 4
            features = self._encode_squares(list(pixels)) if is_default else None
            return None if features is None else _build_output(pooler_output=features)
        return (
            self._encode_smolvlm(pixels, arguments.get("pixel_attention_mask")) if pixels.ndim == 5 else None
        )

    def _encode_qwen(self, pixels: Tensor, grids: Tensor | None) -> BaseModelOutputWithPooling | None:
        shapes = [] if grids is None else grids.tolist()
        patch_counts = [rows * columns for _, rows, columns in shapes]
        if pixels.ndim != 2 or sum(patch_counts) != len(pixels):  # A video has several frames.
            return None
        sizes = [(rows * self._patch, columns * self._patch) for _, rows, columns in shapes]
        if (images := self._encode_tiles(list(map(_Tile, pixels.split(patch_counts), sizes)))) is None:
            return None
        layers = torch.cat(images).to(self._dtype).transpose(0, 1).contiguous()
        features, *deepstack = (layer.split(list(map(len, images))) for layer in layers)
        if not deepstack:
            return _build_output(pooler_output=features)
        deepstack_features = deepstack if self._splits_features else list(layers[1:])
        return _build_output(pooler_output=features, deepstack_features=deepstack_features)

    def _encode_smolvlm(self, pixels: Tensor, mask: Tensor | None) -> BaseModelOutputWithPooling | None:
        is_real = pixels.flatten(2).any(2)  # A batch is padded with all-zero tiles.
        if mask is not None and not mask.flatten(2).all(2)[is_real].all():
            return None
        features = self._encode_squares([pixels[row, column] for row, column in is_real.nonzero().tolist()])
        if features is None:
            return None
        if not self._splits_features:
            return _build_output(pooler_output=features)
        return _build_output(
            pooler_output=[row.flatten(0, 1) for row in features.split(is_real.sum(1).tolist())]
        )

    def _encode_squares(self, tiles: list[Tensor]) -> Tensor | None:
        features = self._encode_tiles([_Tile(tile, (self._tile_side, self._tile_side)) for tile in tiles])
        return None if features is None else torch.stack(features)[:, :, 0].to(self._dtype)

    def _encode_tiles(self, tiles: list[_Tile]) -> list[Tensor] | None:
        """Return each tile's (tokens, feature layers, width) features. Equal tiles are encoded once."""
        keys = list(map(compute_key, tiles))
        features = {key: self._cache[key] for key in keys if key in self._cache}
        missing: dict[Size, dict[Any, Tensor]] = defaultdict(dict)
        for key, tile in zip(keys, tiles, strict=True):
            if key not in features:
                missing[tile.size][key] = tile.pixels
        max_patch_count = _CPU_BATCH_PATCHES if self._device.type == "cpu" else _GPU_BATCH_PATCHES
        for size, group in missing.items():
            patch_count = size[0] * size[1] // self._patch**2
            for batch in batched(group, max(1, max_patch_count // patch_count)):
                if (patches := self._convert_to_patches(torch.stack([group[key] for key in batch]))) is None:
                    return None
                encoded = self._graphs(
                    len(batch) * patch_count, self._architecture.encode_image, patches, size
                )
                for key, tile_features in zip(batch, encoded.chunk(len(batch)), strict=True):
                    features[key] = tile_features.clone()  # A slice would keep the whole batch alive.
                    if len(tile_features) <= self._cache.maxsize:
                        self._cache[key] = features[key]
        return [features[key] for key in keys] or None

    def _convert_to_patches(self, pixels: Tensor) -> Tensor | None:
        patch, dtype = self._patch, self._architecture.precision.dtype
        if pixels.ndim == 4:
            patches = pixels.unfold(2, patch, patch).unfold(3, patch, patch).permute(0, 2, 3, 1, 4, 5)
            return patches.flatten(3).flatten(1, 2).to(dtype)
        # The native encoder has summed the frames' weights, which requires equal frames.
        frames = pixels.unflatten(2, (3, -1, patch * patch))
        return frames[:, :, :, 0].flatten(2).to(dtype) if (frames == frames[:, :, :, :1]).all() else None


def _get_side(size: Any) -> int:
    return size if isinstance(size, int) else size[0]


def _build_output(**fields: Any) -> BaseModelOutputWithPooling:
    has_deepstack = "deepstack_features" in fields
    return (BaseModelOutputWithDeepstackFeatures if has_deepstack else BaseModelOutputWithPooling)(**fields)
