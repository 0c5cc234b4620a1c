"""A still picture as the search sees it, whether its pixels are held or made when they are needed."""

import copy
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import NamedTuple, Self

import numpy as np
import torch
from blake3 import blake3
from cachetools import LRUCache
from PIL import Image

from vabs_fast.errors import InputError
from vabs_fast.ops import crop_resize
from vabs_fast.ops.image import kernel_device

CACHE_BYTES = 192 << 20
_HASHED_BYTES_PER_THREAD = 1 << 21

type Box = tuple[int, int, int, int]
"""A box is x0, y0, x1, y1 in pixels of the upright image, with x1 and y1 exclusive."""

type Size = tuple[int, int]
"""A size is a width and a height."""


class TextLine(NamedTuple):
    """A run of text on one line. A wide gap, as between table cells, ends it."""

    text: str
    box: Box
    confidence: float = 1


class Page(NamedTuple):
    """The page of a document that a picture comes from."""

    document: bytes  # This is the digest of the file.
    name: str  # The file's name is empty if it came as bytes.
    number: int  # Pages count from 1.


class Picture(ABC):
    """An upright, opaque, 8-bit sRGB image. Two with one size and digest are equal, and share cached work."""

    digest: bytes
    device: torch.device = torch.device("cpu")
    page: Page | None = None

    @property
    @abstractmethod
    def size(self) -> Size: ...

    @property
    @abstractmethod
    def pixels(self) -> torch.Tensor:
        """The whole picture on its device, as uint8 HWC. Reading this may decode or render it."""

    @property
    def text(self) -> str:
        """The text layer of a PDF's page. Any other picture has none."""
        return ""

    @property
    def text_lines(self) -> tuple[TextLine, ...]:
        """The text layer with its boxes, in the order in which the PDF draws it."""
        return ()

    @property
    def has_complete_text(self) -> bool:
        """Whether the text layer can replace OCR: it is legible, and holds the text that the page shows."""
        return False

    @property
    def box(self) -> Box:
        return (0, 0, *self.size)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Picture) and self.digest == other.digest and self.size == other.size

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"<Picture: {self.size[0]}x{self.size[1]}>"

    def validate_box(self, box: Sequence[int]) -> Box:
        width, height = self.size
        if len(box) == 4 and all(isinstance(edge, Integral) for edge in box):
            x0, y0, x1, y1 = map(int, box)
            if 0 <= x0 < x1 <= width and 0 <= y0 < y1 <= height:
                return x0, y0, x1, y1
        raise InputError(
            f"a box is four whole numbers, x0, y0, x1, y1, inside the {width}x{height} image: {box}"
        )

    def to(self, device: torch.device) -> Self:
        """Returns the same picture with its pixels on that device, if the image kernels can run there."""
        moved = copy.copy(self)
        moved.device = kernel_device(device)
        return moved

    def list_rasters(self, boxes: Sequence[Box], size: Size) -> list[tuple[torch.Tensor, list[Box]]]:
        """Returns what to resample to get the boxes at this size: pairs of pixels and the boxes within them.

        A bitmap returns one pair, so that one kernel launch cuts every box. A PDF page renders each box.
        """
        return [(self.pixels, list(boxes))]

    def to_pil(self, box: Box | None = None, size: Size | None = None) -> Image.Image:
        """Returns the picture or a box of it, resized if a size is given."""
        box = box or self.box
        size = size or (box[2] - box[0], box[3] - box[1])
        pixels, boxes = self.list_rasters([box], size)[0]
        x0, y0, x1, y1 = boxes[0]
        if size == (x1 - x0, y1 - y0):
            return Image.fromarray(pixels[y0:y1, x0:x1].cpu().numpy())
        resized = crop_resize(pixels, torch.tensor(boxes), size[::-1])[0]
        return Image.fromarray(resized.cpu().numpy())


class DecodedPicture(Picture):
    """A picture that holds its pixels."""

    def __init__(self, pixels: torch.Tensor, digest: bytes) -> None:
        self._pixels, self.digest, self.device = pixels, digest, pixels.device

    @classmethod
    def of(cls, array: np.ndarray) -> Self:
        # The hash is cryptographic, since a server's clients share the caches that it keys.
        threads = min(torch.get_num_threads(), 1 + array.size // _HASHED_BYTES_PER_THREAD)
        return cls(torch.from_numpy(array), blake3(array.reshape(-1).data, max_threads=threads).digest())

    @property
    def size(self) -> Size:
        return self._pixels.shape[1], self._pixels.shape[0]

    @property
    def pixels(self) -> torch.Tensor:
        return self._pixels

    def to(self, device: torch.device) -> Self:
        return type(self)(self._pixels.to(kernel_device(device)), self.digest)


class PixelCache:
    """An LRU cache of decoded pixels, shared by one question's lazy pictures and freed with them."""

    def __init__(self) -> None:
        # No entry counts for more than half, so that two pictures of any size can be compared.
        self._recent: LRUCache[tuple[bytes, Size, torch.device], torch.Tensor]
        self._recent = LRUCache(CACHE_BYTES, lambda pixels: min(pixels.nbytes, CACHE_BYTES // 2))
        self._lock = threading.Lock()

    def get(self, picture: Picture, decode: Callable[[], torch.Tensor]) -> torch.Tensor:
        key = picture.digest, picture.size, picture.device
        with self._lock:
            if key not in self._recent:
                self._recent[key] = decode().to(picture.device)
            return self._recent[key]


class LazyPicture(Picture):
    """A picture that is decoded from its file whenever its pixels have left the cache."""

    def __init__(
        self,
        size: Size,
        digest: bytes,
        decode: Callable[[], torch.Tensor],
        cache: PixelCache,
        page: Page | None = None,
    ) -> None:
        self._size, self.digest, self._decode, self._cache, self.page = size, digest, decode, cache, page

    @property
    def size(self) -> Size:
        return self._size

    @property
    def pixels(self) -> torch.Tensor:
        return self._cache.get(self, self._decode)
