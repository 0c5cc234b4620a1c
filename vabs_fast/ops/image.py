"""Crop, resize, patchify and rearrange uint8 HWC images, on the CPU or with CUDA.

Boxes and permutations on the CPU are checked. Those on a GPU are read there and clamped into range, so
with CUDA nothing waits for the device and a call can be captured in a graph.
"""

import functools
import math
import operator
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import PIL
import torch
from torch import Tensor
from torch.compiler import is_compiling

from vabs_fast import _native
from vabs_fast.ops.image_plain import crop_patches_plain, crop_resize_plain, rearrange_plain

__all__ = [
    "crop_patches",
    "crop_patches_plain",
    "crop_resize",
    "crop_resize_plain",
    "image_path",
    "rearrange",
    "rearrange_plain",
]

_CPU = torch.device("cpu")
_MAX_SIDE = 1 << 24  # Keeps the kernels' arithmetic on one axis within int32.
_BITS = {torch.float32: torch.int32, torch.bfloat16: torch.int16, torch.float16: torch.int16}


def crop_resize(image: Tensor, boxes: Tensor, size: Sequence[int], filter: str = "bicubic") -> Tensor:
    """Crops each (x0, y0, x1, y1) box and resizes it to (height, width). Returns uint8 NHWC.

    The result equals the installed Pillow's `image.crop(box).resize(...)` bit for bit. `filter` is
    "bicubic" or "lanczos".
    """
    if is_compiling():
        return torch.ops.vabs_fast.crop_resize(image, boxes, size, filter)
    height, width = _pair("size", size)
    return _resize(image, boxes, (height, width), filter).view(len(boxes), height, width, 3)


def crop_patches(
    image: Tensor,
    boxes: Tensor,
    size: Sequence[int],
    *,
    patch: int,
    mean: Sequence[float],
    std: Sequence[float],
    merge: int = 1,
    filter: str = "bicubic",
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Fuses `crop_resize` with (pixel / 255 - mean) / std. Returns (N, patches, 3 * patch * patch).

    A patch is in (channel, row, column) order, as a convolution's flattened weight is. Patches come in
    blocks of merge x merge; blocks, and the patches in a block, are in row-major order.
    """
    if is_compiling():
        return torch.ops.vabs_fast.crop_patches(image, boxes, size, patch, mean, std, merge, filter, dtype)
    height, width = _pair("size", size)
    patch, merge = _pair("patch and merge", (patch, merge))
    if height % (patch * merge) or width % (patch * merge):
        raise ValueError(f"size must be a multiple of patch * merge = {patch * merge}, got {(height, width)}")
    if dtype not in _BITS:
        raise ValueError(f"dtype must be float32, bfloat16 or float16, got {dtype}")
    table = _normalisation_table(_per_channel("mean", mean), _per_channel("std", std), dtype)
    return _resize(image, boxes, (height, width), filter, patch, merge, dtype, table)


def rearrange(image: Tensor, permutations: Tensor, grid: Sequence[int]) -> Tensor:
    """Cuts the image into a (rows, columns) grid, and reassembles it in each order. Returns uint8 NHWC.

    Entry i of a permutation is the 0-based piece shown at position i; a piece may repeat. Pixels left over
    at the right and bottom edges stay in place.
    """
    if is_compiling():
        return torch.ops.vabs_fast.rearrange(image, permutations, grid)
    rows, columns = _pair("grid", grid)
    height, width = _check_image(image)
    if rows > height or columns > width:
        raise ValueError(f"grid {(rows, columns)} is finer than the image's {(height, width)} pixels")
    device = kernel_device(image.device)
    permutations = _indices("permutations", permutations, rows * columns, device)
    if permutations.is_cpu and ((permutations < 0) | (permutations >= rows * columns)).any():
        raise ValueError(f"permutations must hold pieces from 0 to {rows * columns - 1}")
    out = torch.empty(len(permutations), height, width, 3, dtype=torch.uint8, device=device)
    if len(out) and not out.is_meta:
        with _launch(image, permutations, device) as (source, address, on):
            _native.Rearrange(source, address, len(out), rows, columns, out.data_ptr()).run(on)
    return out.to(image.device)


def image_path(device: torch.device | str) -> str:
    """Names the code that the image ops run for tensors on `device`, such as "CUDA" or "C++ avx2".

    The environment variable VABS_IMAGE_PATH forces a CPU path.
    """
    return "CUDA" if kernel_device(torch.device(device)).type == "cuda" else f"C++ {_cpu_path()}"


def _resize(
    image: Tensor,
    boxes: Tensor,
    size: tuple[int, int],
    filter: str,
    patch: int = 1,
    merge: int = 1,
    dtype: torch.dtype = torch.uint8,
    table: Tensor | None = None,
) -> Tensor:
    height, width = _check_image(image)
    if filter not in ("bicubic", "lanczos"):
        raise ValueError(f'filter must be "bicubic" or "lanczos", got {filter!r}')
    device = kernel_device(image.device)
    boxes = _indices("boxes", boxes, 4, device)
    if boxes.is_cpu:
        for x0, y0, x1, y1 in boxes.tolist():
            if not (0 <= x0 < x1 <= width and 0 <= y0 < y1 <= height):
                raise ValueError(f"box {(x0, y0, x1, y1)} is empty or outside the {width}x{height} image")
    out = torch.empty(len(boxes), math.prod(size) // patch**2, 3 * patch**2, dtype=dtype, device=device)
    if len(out) and not out.is_meta:
        views = _native.Views(out.data_ptr(), *size, patch, merge, out.element_size())
        kind, order = _native.Filter.__members__[filter], _pass_order(PIL.__version__)
        with _launch(image, boxes, device) as (source, address, on):
            job = _native.Resize(
                source, address, len(out), kind, order, views, 0 if table is None else table.data_ptr()
            )
            workspace = out.new_empty(job.workspace_bytes(on), dtype=torch.uint8)
            job.run(workspace.data_ptr(), on)
    return out.to(image.device)


@functools.cache
def _pass_order(pillow_version: str) -> _native.VerticalFirst:
    """Returns the rule by which this Pillow decides to run its vertical pass before its horizontal one."""
    release = tuple(map(int, pillow_version.split(".")[:2]))
    return _native.VerticalFirst.tall if release >= (13, 0) else _native.VerticalFirst.slivers


@functools.lru_cache(maxsize=16)
def _normalisation_table(mean: tuple[float, ...], std: tuple[float, ...], dtype: torch.dtype) -> Tensor:
    """Returns the bits of each channel's value at each grey level, as (3, 256) int32."""
    if 0 in std:
        raise ValueError(f"std must not be zero, got {std}")
    levels = torch.arange(256, dtype=torch.float32, device=_CPU)
    values = (levels / 255 - levels.new_tensor(mean)[:, None]) / levels.new_tensor(std)[:, None]
    return values.to(dtype).view(_BITS[dtype]).int()


def _cpu_path() -> str:
    paths = _native.image_paths()
    path = os.environ.get("VABS_IMAGE_PATH") or paths[0]
    if path not in paths:
        raise ValueError(f"VABS_IMAGE_PATH must be one of {', '.join(paths)} on this machine, got {path!r}")
    return path


@functools.cache
def _cuda_usable(index: int) -> bool:
    with torch.cuda.device(index):
        return _native.cuda_usable(index)


def kernel_device(device: torch.device) -> torch.device:
    """Returns the device whose kernel serves a tensor on `device`. It is the CPU if there is no other."""
    if device.type == "cuda" and torch.cuda.is_available():
        index = torch.cuda.current_device() if device.index is None else device.index
        return device if _cuda_usable(index) else _CPU
    return device if device.type == "meta" else _CPU


@contextmanager
def _launch(
    image: Tensor, indices: Tensor, device: torch.device
) -> Iterator[tuple[_native.Image, int, _native.Launch]]:
    """Yields a kernel's inputs on `device`, and keeps their memory alive until the block ends."""
    image = image.to(device)
    if image.stride()[1:] != (3, 1):
        image = image.contiguous()
    # The caller may reuse pinned indices at once, so only pageable ones are left to copy in stream order.
    indices = indices.to(device, non_blocking=device.type == "cuda" and not indices.is_pinned())
    source = _native.Image(image.data_ptr(), image.shape[0], image.shape[1], image.stride(0))
    if device.type == "cuda":
        with torch.cuda.device(device):
            stream = torch.cuda.current_stream().cuda_stream
            yield source, indices.data_ptr(), _native.Launch("cuda", 1, device.index, stream)
    else:
        yield source, indices.data_ptr(), _native.Launch(_cpu_path(), torch.get_num_threads(), 0, 0)


def _describe(value: object) -> str:
    return f"{value.dtype} {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__


def _check_image(image: Tensor) -> tuple[int, int]:
    if not (isinstance(image, Tensor) and image.dtype == torch.uint8 and image.shape[2:] == (3,)):
        raise ValueError(f"image must be a uint8 tensor of shape (height, width, 3), got {_describe(image)}")
    return _pair("the image's height and width", tuple(image.shape[:2]))


def _indices(name: str, values: Tensor, columns: int, device: torch.device) -> Tensor:
    """Returns `values` as contiguous int64, brought to the CPU if the kernel runs there."""
    if (
        not isinstance(values, Tensor)
        or values.shape[1:] != (columns,)
        or values.is_floating_point()
        or values.is_complex()
        or values.dtype == torch.bool
    ):
        raise ValueError(f"{name} must be an integer tensor of shape (N, {columns}), got {_describe(values)}")
    if values.is_meta and device.type != "meta":
        raise ValueError(f"{name} are on the meta device, but the image is not")
    return (values.cpu() if device == _CPU else values).long().contiguous()


def _pair(name: str, values: Sequence[int]) -> tuple[int, int]:
    try:
        first, second = map(operator.index, values)
    except (TypeError, ValueError):
        first = second = 0
    if not (0 < first <= _MAX_SIDE and 0 < second <= _MAX_SIDE):
        raise ValueError(f"{name} must be two integers from 1 to {_MAX_SIDE}, got {values!r}")
    return first, second


def _per_channel(name: str, values: Sequence[float]) -> tuple[float, ...]:
    try:
        numbers = tuple(map(float, values))
    except (TypeError, ValueError):
        numbers = ()
    if len(numbers) != 3 or not all(map(math.isfinite, numbers)):
        raise ValueError(f"{name} must be three finite numbers, got {values!r}")
    return numbers
