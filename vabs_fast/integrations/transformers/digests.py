"""Cache keys for tensors. They depend on the content, so an input that the caller edits gets a new key."""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from blake3 import blake3
from PIL import Image
from torch import Tensor

_CHECKSUM_CHUNK_ELEMENTS = 1 << 22
_BAND_PIXELS = 1 << 17  # A band fits the CPU's cache.
_STRIPE_PIXELS = 1 << 22  # the work of one thread's task


def summarize_rows(matrix: Tensor) -> np.ndarray:
    """Return host bytes that identify each row: the row itself on a CPU, and its checksum elsewhere."""
    rows = matrix.detach().contiguous().view(torch.uint8)
    return (rows if rows.is_cpu else compute_checksums(rows).cpu().view(torch.uint8)).numpy()


def compute_checksums(rows: Tensor) -> Tensor:
    """Return two random linear hashes of each row of bytes. Rows collide with a probability below 2**-64."""
    words = rows.view(torch.int32) if rows.shape[1] % 4 == 0 and rows.storage_offset() % 4 == 0 else rows
    multipliers = _get_multipliers(words.shape[1], words.device)
    chunks = words.split(max(1, _CHECKSUM_CHUNK_ELEMENTS // words.shape[1]))
    return torch.cat([(chunk[:, None] * multipliers).sum(2) for chunk in chunks])


@functools.lru_cache(16)
def _get_multipliers(count: int, device: torch.device) -> Tensor:
    # NumPy's generator leaves the caller's torch seed untouched.
    return torch.from_numpy(np.random.default_rng(0).integers(-(2**63), 2**63, (2, count))).to(device)


def compute_digest(*arrays: np.ndarray) -> bytes:
    digest = blake3()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.digest()


def _hash_image(image: Image.Image) -> tuple[bytes, ...]:
    """Return a digest of each stripe of rows. It runs on every call, since an image is mutable."""
    image.load()
    row_count = max(1, _STRIPE_PIXELS // max(1, image.width))
    stripes = [range(image.height)[top : top + row_count] for top in range(0, image.height, row_count)]
    hash_rows = functools.partial(_hash_rows, image)
    if len(stripes) <= 1:
        return tuple(map(hash_rows, stripes))
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return tuple(pool.map(hash_rows, stripes))


def _hash_rows(image: Image.Image, rows: range) -> bytes:
    """`tobytes` would repack each pixel while it holds the GIL, so rows are pasted into a mapped buffer."""
    width, digest = image.width, blake3()
    height = min(len(rows), max(1, _BAND_PIXELS // max(1, width)))
    mode = "L" if image.mode == "L" else "RGBA"  # Pillow pads an RGB pixel to four bytes.
    buffer = np.zeros((height, width * len(mode)), np.uint8)
    band = Image.frombuffer(mode, (width, height), buffer, "raw", mode, 0, 1)
    for top in rows[::height]:
        band.im.paste(image.im, (0, -top, width, image.height - top))  # `Image.paste` would copy both images.
        digest.update(buffer[: rows.stop - top].reshape(-1).data)
    return digest.digest()


class UnhashableInputError(TypeError):
    """A value's content cannot be identified, so a result that depends on it must not be cached."""


def compute_key(value: Any) -> Any:
    """Return a hashable key for nested lists and dicts of tensors, arrays, images and scalars."""
    match value:
        case None | bool() | int() | float() | str() | torch.dtype() | torch.device():
            return type(value), value
        case list() | tuple():
            return tuple(map(compute_key, value))
        case dict():
            return frozenset((name, compute_key(item)) for name, item in value.items())
        case Tensor() if value.numel():
            rows = summarize_rows(value.reshape(-1, value.shape[-1] if value.ndim else 1))
            return value.shape, value.dtype, value.device, compute_digest(rows)
        case np.ndarray() if not value.dtype.hasobject:
            return value.shape, value.dtype, compute_digest(value)
        case Image.Image() if value.mode in ("RGB", "RGBA", "L") and "transparency" not in value.info:
            return value.mode, value.size, _hash_image(value)
    raise UnhashableInputError(type(value).__name__)
