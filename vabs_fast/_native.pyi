"""Kernels on raw addresses. The wrappers in vabs_fast.ops check every argument."""

from collections.abc import Sequence
from enum import Enum

def image_paths() -> list[str]: ...
def cuda_usable(device: int, /) -> bool: ...
def release_team() -> None: ...

class Filter(Enum):
    bicubic = 0
    lanczos = 1

class VerticalFirst(Enum):
    slivers = 0
    tall = 1

class Launch:
    def __init__(self, path: str, threads: int, device: int, stream: int, /) -> None: ...

class Image:
    def __init__(self, data: int, height: int, width: int, stride: int, /) -> None: ...

class Views:
    def __init__(
        self, data: int, height: int, width: int, patch: int, merge: int, element_size: int, /
    ) -> None: ...

class Resize:
    def __init__(
        self,
        image: Image,
        boxes: int,
        count: int,
        filter: Filter,
        order: VerticalFirst,
        views: Views,
        table: int,
        /,
    ) -> None: ...
    def workspace_bytes(self, on: Launch, /) -> int: ...
    def run(self, workspace: int, on: Launch, /) -> None: ...

class Rearrange:
    def __init__(
        self, image: Image, permutations: int, count: int, rows: int, columns: int, out: int, /
    ) -> None: ...
    def run(self, on: Launch, /) -> None: ...

# Tensors are (x, residual, weight, bias, normed, total) and (x, cos, sin, weight, out). 0 is an absent one.
def add_norm(tensors: Sequence[int], shape: Sequence[int], eps: float, threads: int, /) -> None: ...
def rotate(
    tensors: Sequence[int], shape: Sequence[int], stride: int, eps: float, threads: int, /
) -> None: ...

HAS_INT8: bool
HAS_INT16: bool

# A weight is (panels, steps, outputs, inputs, bits); heads are (data, stride between tokens, count).
def integer_pack(rows: int, weight: tuple[int, int, int, int, int], threads: int, /) -> None: ...
def integer_linear(
    x: int,
    rows: int,
    weight: tuple[int, int, int, int, int],
    bias: int,
    activation: int,
    out: int,
    width: int,
    threads: int,
    /,
) -> None: ...
def integer_attend(
    q: tuple[int, int, int],
    k: tuple[int, int, int],
    v: tuple[int, int, int],
    dim: int,
    query_starts: int,
    key_starts: int,
    segments: int,
    key_rows: int,
    causal: bool,
    score_bits: int,
    out: int,
    threads: int,
    /,
) -> None: ...
