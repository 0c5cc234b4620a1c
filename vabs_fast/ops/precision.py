"""Which arithmetic a model runs in, and the kernels that follow from it on this machine."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from vabs_fast import _native
from vabs_fast.errors import InputError
from vabs_fast.ops.attention import Segments, attend, attend_int8, attend_int16, attention_path
from vabs_fast.ops.float8 import FLOAT8
from vabs_fast.ops.linear import Float8Linear, Int8Linear, Int16Linear, Linear, OneDnnLinear, WidenedLinear

# The last four name the matrix products; everything between them has the type given here.
ACTIVATIONS = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "int16": torch.float32,
    "mixed": torch.float32,
    "int8": torch.float32,
    "float8": torch.bfloat16,
}
KV_TYPES = {"bfloat16": torch.bfloat16, "float8": FLOAT8}
_OWN_LINEARS: dict[str, type[Linear]] = {
    "int16": Int16Linear,
    "mixed": Int16Linear,
    "int8": Int8Linear,
    "float8": Float8Linear,
}
_INTEGERS = ("int16", "mixed", "int8")


@dataclass(frozen=True)
class Precision:
    device: torch.device
    name: str
    kv_name: str | None = None  # Without one, keys and values are cached in the activations' type.

    @classmethod
    def choose(
        cls,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        kv_dtype: str | None = None,
    ) -> "Precision":
        """Checks that this machine can do it. The default is the fastest that is as exact as bfloat16."""
        place = _find_device(device)
        if place.type == "cuda":
            _check_torch_has_code_for(place)
        name = _fastest(place) if dtype is None else str(dtype).removeprefix("torch.")
        if name not in ACTIVATIONS:
            raise InputError(f"unknown dtype {name!r}: use one of {', '.join(ACTIVATIONS)}")
        if name in _INTEGERS and not (place.type == "cpu" and has_integers(name)):
            raise InputError(f"dtype {name} needs a CPU with AVX2")
        # AVX2 sums in 16 bits, so its values have a smaller range, and the scores' error doubles.
        if name == "int8" and not _cpu_has("avx512_vnni"):
            raise InputError("dtype int8 needs a CPU with AVX-512 VNNI; use mixed")
        if name == "float8" and not supports_float8(place):
            raise InputError("dtype float8 needs a CUDA device of compute capability 8.9 or later")
        if kv_dtype not in (None, *KV_TYPES):
            raise InputError(f"unknown kv_dtype {kv_dtype!r}: use one of {', '.join(KV_TYPES)}")
        if kv_dtype == "float8" and place.type != "cpu" and not supports_float8(place):
            raise InputError(
                "kv_dtype float8 needs a CPU, or a CUDA device of compute capability 8.9 or later"
            )
        return cls(place, name, kv_dtype)

    @property
    def description(self) -> str:
        return f"{self.name}, {self.kv_name} KV cache" if self.kv_name else self.name

    @property
    def of_tower(self) -> "Precision":
        """The vision tower does most of the work, and 8 bits harm it far less than the language model."""
        return replace(self, name="int8") if self.name == "mixed" else self

    @property
    def kv_dtype(self) -> torch.dtype:
        return KV_TYPES[self.kv_name] if self.kv_name else self.dtype

    @property
    def dtype(self) -> torch.dtype:
        return ACTIVATIONS[self.name]

    @property
    def linear(self) -> type[Linear]:
        if self.name in _OWN_LINEARS:
            return _OWN_LINEARS[self.name]
        if self.device.type != "cpu" or self.name == "float32":
            return Linear
        return OneDnnLinear if self.name == "bfloat16" and _cpu_has("avx512_bf16") else WidenedLinear

    @property
    def attend(self) -> Callable[[Tensor, Tensor, Tensor, Segments], Tensor]:
        return attend_int16 if self.name in _INTEGERS else attend

    @property
    def attend_in_tower(self) -> Callable[[Tensor, Tensor, Tensor, Segments], Tensor]:
        return attend_int8 if self.of_tower.name == "int8" else self.attend

    @property
    def attention_path(self) -> str:
        return "C++ integers" if self.name in _INTEGERS else attention_path(self.device, self.dtype)


def has_integers(name: str) -> bool:
    return _native.HAS_INT16 if name == "int16" else _native.HAS_INT8


def supports_float8(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def _cpu_has(feature: str) -> bool:
    return bool(torch.cpu.get_capabilities().get(feature))


def _find_device(device: str | torch.device | None) -> torch.device:
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=device).device  # with its index, so that it equals a tensor's
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"cannot use device {str(device)!r}: {str(error).splitlines()[0]}") from None


def _check_torch_has_code_for(device: torch.device) -> None:
    """Without this, the first kernel on an older card would fail with a raw CUDA error."""
    major, minor = torch.cuda.get_device_capability(device)
    built = [int(match[1]) for name in torch.cuda.get_arch_list() if (match := re.match(r"sm_(\d+)", name))]
    if 10 * major + minor < min(built, default=0):
        raise InputError(
            f"this build of torch has no code for a GPU of compute capability {major}.{minor}: "
            "install one for an older CUDA release, or use the device cpu"
        )


def _fastest(device: torch.device) -> str:
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.get_device_capability(device) >= (8, 0) else "float16"
    if device.type != "cpu":
        return "float32"
    if _cpu_has("amx_bf16"):
        return "bfloat16"
    return next(filter(has_integers, ("mixed", "int16")), "float32")
