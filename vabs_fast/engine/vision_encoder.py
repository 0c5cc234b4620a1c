"""Encodes each distinct view once, and caches its features."""

import functools
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakValueDictionary

import torch
from cachetools import LRUCache
from torch import Tensor

from vabs_fast.backends.base import View
from vabs_fast.engine.cuda_graph import GraphCache
from vabs_fast.media import Box, Picture
from vabs_fast.models.base import Architecture, Layout, Size
from vabs_fast.ops.dispatch import upload
from vabs_fast.ops.image import kernel_device
from vabs_fast.utils.profiling import time_stage

_MAX_BLANK_TILES = 8


class ViewKey(NamedTuple):
    """Identifies a view's features. It holds no pixels, so a cache keeps no picture alive."""

    picture_size: tuple[int, int]
    digest: bytes
    box: Box
    layout: Layout
    thumbnail_layout: Layout | None = None  # of the one-tile view that replaces the last tile


@dataclass(eq=False)
class ViewEncoding:
    """The state of a view: its tiles are extracted, then encoded over one or more steps."""

    key: ViewKey
    tiles: Tensor | None = None  # (tiles, patches, values)
    encoded: list[Tensor] = field(default_factory=list)  # the features of each finished tile
    features: Tensor | None = None  # (visual tokens, 1 + deepstack layers, width)
    thumbnail: Tensor | None = None  # the last tile's features, if an overview has already encoded it

    @property
    def pending_tile_count(self) -> int:
        """The number of tiles that are extracted but not encoded."""
        return 0 if self.tiles is None or self.features is not None else len(self.tiles) - len(self.encoded)


class VisionEncoder:
    """Lookups and patch extraction are thread-safe. Only the thread that runs a step may call `encode`."""

    def __init__(self, architecture: Architecture, graphs: GraphCache, capacity: int) -> None:
        self._architecture, self._graphs = architecture, graphs
        self._get_layout = functools.lru_cache(256)(architecture.compute_layout)
        self._lock = threading.Lock()
        self._in_use: WeakValueDictionary[ViewKey, ViewEncoding] = WeakValueDictionary()
        self.cache: LRUCache[ViewKey, Tensor] = LRUCache(capacity, len)  # bounded in tokens
        self._blank_features: LRUCache[tuple[Size, bytes], Tensor] = LRUCache(_MAX_BLANK_TILES)

    def get_key(self, view: View) -> ViewKey:
        budget = self._architecture.default_budget if view.budget is None else view.budget
        layout = self._get_layout(view.size, None if isinstance(budget, str) else budget)
        key = ViewKey(view.picture.size, view.picture.digest, view.box, layout)
        if view.reuses_overview and layout.size != layout.tile:
            overview = self._get_layout(view.size, self._architecture.default_budget)
            return key._replace(thumbnail_layout=overview if overview.size == layout.tile else None)
        return key

    def clear(self) -> None:
        with self._lock:
            self.cache.clear()
            self._in_use.clear()
        self._blank_features = LRUCache(_MAX_BLANK_TILES)

    def get_encoding(self, key: ViewKey) -> ViewEncoding:
        """Return the encoding that concurrent callers share. It has its features if they are cached."""
        with self._lock:
            encoding = ViewEncoding(key, features=self.cache.get(key))
            if key.thumbnail_layout and encoding.features is None:
                encoding.thumbnail = self.cache.get(
                    key._replace(layout=key.thumbnail_layout, thumbnail_layout=None)
                )
            return self._in_use.setdefault(key, encoding)

    @time_stage("preprocessing")
    def extract_patches(self, pictures: Mapping[ViewEncoding, Picture]) -> None:
        """Set each encoding's tiles, which may decode its picture's file."""
        groups: dict[tuple[Picture, Layout], list[ViewEncoding]] = defaultdict(list)
        for encoding, picture in pictures.items():
            groups[picture, encoding.key.layout].append(encoding)
        for (picture, layout), group in groups.items():
            extracted = self._iterate_tiles(picture, [encoding.key.box for encoding in group], layout)
            for encoding, tiles in zip(group, extracted, strict=True):
                key = encoding.key
                if key.thumbnail_layout and encoding.thumbnail is None:
                    tiles[-1:] = next(self._iterate_tiles(picture, [key.box], key.thumbnail_layout))
                encoding.tiles = tiles if encoding.thumbnail is None else tiles[:-1]

    def _iterate_tiles(self, picture: Picture, view_boxes: list[Box], layout: Layout) -> Iterator[Tensor]:
        device = self._architecture.precision.device
        patch_device = kernel_device(device)  # Without CUDA kernels, only the tiles are copied to the GPU.
        with time_stage("file_decoding"):
            rasters = picture.list_rasters(view_boxes, layout.size[::-1])
        for pixels, boxes in rasters:
            tiles = self._architecture.extract_patches(
                pixels.to(patch_device), upload(boxes, patch_device), layout
            )
            yield from tiles.to(device).chunk(len(boxes))

    def encode(self, counts: Mapping[ViewEncoding, int]) -> list[ViewEncoding]:
        """Encode the next `counts` equal-sized tiles of each view as one batch. Return the finished views."""
        parts = []
        for encoding, count in counts.items():
            assert encoding.tiles is not None
            parts.append(encoding.tiles.narrow(0, len(encoding.encoded), count))
        tiles = parts[0] if len(parts) == 1 else torch.cat(parts)
        encoded = self._encode_tiles(tiles, next(iter(counts)).key.layout.tile).unflatten(0, (len(tiles), -1))
        for encoding, view_tiles in zip(counts, encoded.split(list(counts.values())), strict=True):
            if len(view_tiles) < encoding.pending_tile_count:
                encoding.encoded += view_tiles.unbind()
                continue
            reused = [] if encoding.thumbnail is None else [encoding.thumbnail]
            # Copy, since a slice would keep the whole batch alive.
            encoding.features = features = torch.cat([*encoding.encoded, view_tiles.flatten(0, 1), *reused])
            encoding.tiles, encoding.encoded = None, []
            if len(features) <= self.cache.maxsize:
                with self._lock:
                    self.cache[encoding.key] = features
        return [encoding for encoding in counts if encoding.features is not None]

    def _encode_tiles(self, tiles: Tensor, size: Size) -> Tensor:
        # Pages and screenshots often have blank tiles. On a GPU, the check would force a synchronization.
        if tiles.is_cpu and len(tiles) == 1 and torch.equal(tiles[0, 1:], tiles[0, :-1]):
            key, blank_features = (
                (size, tiles[0, 0].view(torch.uint8).numpy().tobytes()),
                self._blank_features,
            )
            if key not in blank_features:
                blank_features[key] = self._architecture.encode_image(tiles, size)
            return blank_features[key]
        return self._graphs(tiles.shape[0] * tiles.shape[1], self._architecture.encode_image, tiles, size)

    def encode_views(self, views: Sequence[View]) -> list[ViewEncoding]:
        """Extract and encode `views` without a scheduler, and return their encodings."""
        encodings = [self.get_encoding(self.get_key(view)) for view in views]
        for encoding, view in zip(encodings, views, strict=True):
            if encoding.features is None:
                self.extract_patches({encoding: view.picture})
                self.encode({encoding: encoding.pending_tile_count})
        return encodings
