"""Reports which kernels this machine runs, and checks each op against its reference implementation."""

import io
import math
import os
import platform
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass
from importlib import metadata
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from vabs_fast import __version__
from vabs_fast.backends.base import View
from vabs_fast.media import jpeg_gpu
from vabs_fast.ops import attention, attention_weights, cascade, float8, image, layers, scoring
from vabs_fast.ops.attention_selection import BACKENDS, PHASES, Trial, Workload, run_trial, select_backend
from vabs_fast.ops.dispatch import takes_native, upload_all, uses_triton
from vabs_fast.ops.linear import Linear
from vabs_fast.ops.precision import Precision, supports_float8
from vabs_fast.search.proposers.attention import GPU_PROPOSALS_VARIABLE, compute_proposals

_TOLERANCES = {"float32": 1e-4, "int16": 2e-3, "mixed": 0.05, "int8": 0.05, "float8": 0.1}
_PACKAGES = ("torch", "transformers", "triton", "pillow", "peft")


@dataclass(frozen=True)
class OpCheck:
    op: str
    path: str
    ok: bool
    error: float | None  # the maximum absolute error, relative to the maximum absolute value
    failure: str | None = None

    def __str__(self) -> str:
        detail = self.failure or f"error {self.error:.1e}"
        return f"{self.op:18}{self.path:20}{'ok' if self.ok else 'FAILED':8}{detail}"


@dataclass(frozen=True)
class OptInCheck:
    setting: str  # what enables the path
    is_enabled: bool
    check: OpCheck

    def __str__(self) -> str:
        return f"{self.check}; {'on' if self.is_enabled else f'off (enable with {self.setting})'}"


@dataclass(frozen=True)
class AttentionChoice:
    phase: str
    backend: str
    trials: list[Trial]

    def __str__(self) -> str:
        results = [
            f"{backend}: {failure}" if seconds is None else f"{backend} {seconds * 1e3:.3g} ms"
            for backend, seconds, failure in map(astuple, self.trials)
        ]
        return f"{self.phase + ' attention':18}{self.backend:20}{'; '.join(results)}"


@dataclass(frozen=True)
class DiagnosticReport:
    versions: dict[str, str | None]
    device: str
    dtype: str
    checks: list[OpCheck]
    attention: list[AttentionChoice]  # empty except on a GPU
    opt_in: list[OptInCheck]  # empty except on a GPU

    @property
    def ok(self) -> bool:
        return all(
            check.ok for check in (*self.checks, *(each.check for each in self.opt_in if each.is_enabled))
        )

    def __str__(self) -> str:
        lines = [f"{name:18}{version or 'not installed'}" for name, version in self.versions.items()]
        lines += [f"{'device':18}{self.device}", f"{'dtype':18}{self.dtype}"]
        for section in (self.checks, self.attention, self.opt_in):
            lines += ["", *map(str, section)] if section else []
        return "\n".join(lines)


class _OpCase(NamedTuple):
    op: str
    path: str
    optimized: Callable[..., Any]
    reference: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@torch.inference_mode()
def run_diagnostics(device: str | None, dtype: str | None) -> DiagnosticReport:
    precision = Precision.choose(device, dtype)
    if precision.device.type == "cuda":
        device_name = torch.cuda.get_device_name(precision.device)
    else:
        device_name = torch.cpu.get_capabilities().get("cpu_name", "CPU")
    versions = {
        "vabs_fast": __version__,
        "python": platform.python_version(),
        **{package: _get_version(package) for package in _PACKAGES},
    }
    checks = [_check_op(case, _TOLERANCES.get(precision.name, 2e-2)) for case in _build_cases(precision)]
    choices, opt_in = [], []
    if precision.attention_path == "Triton":
        choices, opt_in = list(_select_attention(precision)), list(check_opt_in_paths(precision))
    device = f"{precision.device} ({device_name})"
    return DiagnosticReport(versions, device, precision.name, checks, choices, opt_in)


def _select_attention(precision: Precision) -> Iterator[AttentionChoice]:
    """Time every backend on Qwen3-VL-8B's head shapes. A model repeats the selection for its own."""
    for phase in PHASES:
        heads = (16, 16, 72) if phase == "encoder" else (32, 8, 128)
        workload = Workload(phase, *heads, precision.dtype, precision.dtype, precision.device)
        yield AttentionChoice(
            phase, select_backend(workload), [run_trial(name, workload) for name in BACKENDS]
        )


def check_opt_in_paths(precision: Precision) -> Iterator[OptInCheck]:
    """Check each GPU path that is not a default, whether or not it is enabled."""
    device, dtype, generator = precision.device, precision.dtype, np.random.default_rng(0)

    def check_variable(variable: str, case: _OpCase, tolerance: float) -> OptInCheck:
        return OptInCheck(f"{variable}=1", os.environ.get(variable) == "1", _check_op(case, tolerance))

    q, k, v, segments = Workload("decode", 4, 2, 64, dtype, dtype, device).build_inputs([(1, 2500)] * 8)
    key_slots = np.tile(np.arange(2500), (8, 1))
    key_slots[:, -9:] += generator.integers(9, 999, (8, 9))
    key_rows, *plan = upload_all(
        [key_slots.flatten(), *cascade.plan_cascade(list(key_slots), [1] * 8, 8)], device
    )
    arguments = q, k, v, segments._replace(key_rows=key_rows, cascade=cascade.Cascade(*plan))
    case = _OpCase("cascade attention", "Triton", attention.attend, attention.attend_plain, arguments, {})
    yield check_variable(cascade.CASCADE_VARIABLE, case, 2e-2)

    Image.fromarray(generator.integers(64, 192, (240, 320, 3), np.uint8)).save(file := io.BytesIO(), "JPEG")
    jpeg = Image.open(file)
    case = _OpCase(
        "JPEG decoding",
        "nvJPEG",
        lambda: jpeg_gpu.decode_on_gpu(jpeg, file.getvalue()).cpu(),
        lambda: torch.tensor(np.asarray(jpeg)),
        (),
        {},
    )
    yield check_variable(jpeg_gpu.GPU_JPEG_VARIABLE, case, 0.05)

    attention_map, view = torch.tensor(generator.random((15, 20), np.float32)), View.of(jpeg)
    case = _OpCase(
        "proposals",
        "torch",
        lambda: compute_proposals(attention_map.to(device), view, 100).weights.cpu(),
        lambda: compute_proposals(attention_map, view, 100).weights,
        (),
        {},
    )
    yield check_variable(GPU_PROPOSALS_VARIABLE, case, 1e-4)

    if supports_float8(device):
        x = q.flatten(1)
        case = _OpCase(
            "norm to FP8",
            "Triton",
            lambda *args: float8.add_norm_quantized(*args)[0].to(dtype),
            lambda *args: layers.add_norm_plain(*args)[0],
            (x, x.flip(0), x[0], None, 1e-6),
            {},
        )
        yield OptInCheck("--dtype float8", precision.name == "float8", _check_op(case, _TOLERANCES["float8"]))


def _get_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _build_cases(precision: Precision) -> Iterator[_OpCase]:
    device, generator = precision.device, torch.Generator().manual_seed(0)

    def sample_normal(*shape: int, dtype: torch.dtype = precision.dtype) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    def build_case(module: Any, op: str, path: str, *args: Any, **kwargs: Any) -> _OpCase:
        return _OpCase(op, path, getattr(module, op), getattr(module, op + "_plain"), args, kwargs)

    pixels = torch.randint(256, (300, 400, 3), generator=generator, dtype=torch.uint8).to(device)
    boxes = torch.tensor([[0, 0, 280, 210], [120, 90, 400, 300], [7, 9, 30, 20]], device=device)
    path = image.image_path(device)
    yield build_case(image, "crop_resize", path, pixels, boxes, (64, 96), "lanczos")
    normalization = {"mean": (0.5, 0.4, 0.3), "std": (0.2, 0.3, 0.4), "dtype": precision.dtype}
    yield build_case(image, "crop_patches", path, pixels, boxes, (64, 96), patch=16, merge=2, **normalization)
    yield build_case(
        image, "rearrange", path, pixels, torch.tensor([[4, 2, 0, 5, 1, 3]], device=device), (2, 3)
    )

    path = "Triton" if uses_triton(device) else "torch"
    x, weight = sample_normal(50, 256), sample_normal(3008, 256) / 16
    yield build_case(scoring, "positive_logprob", path, x, [3, 70, 2999], weight=weight)
    yield build_case(scoring, "fuse_scores", path, *sample_normal(2, 9, dtype=torch.float32), [4, 2, 3])
    fused_path = "C++" if takes_native(x) else path
    yield build_case(
        layers, "add_norm", fused_path, x, sample_normal(50, 256), sample_normal(256), None, 1e-6
    )
    yield build_case(
        layers,
        "rotate",
        fused_path,
        x.view(50, 4, 64),
        *sample_normal(2, 50, 32, dtype=torch.float32),
        sample_normal(64),
    )
    yield build_case(layers, "gate", path, x, sample_normal(50, 256))

    offsets = torch.tensor([[0, 40, 50], [0, 40, 90]], dtype=torch.int32, device=device)
    segments = attention.Segments(
        offsets[0], offsets[1], 40, torch.arange(90, device=device) % 50, causal=True
    )
    decoder_args = (x.view(50, 4, 64), *sample_normal(2, 50, 2, 64), segments)
    encoder_args = (*sample_normal(400, 3, 4, 72).unbind(1), attention.Segments.equal(2, 200, device))
    reference = attention.attend_plain
    yield _OpCase("attend, decoder", precision.attention_path, precision.attend, reference, decoder_args, {})
    yield _OpCase(
        "attend, tower", precision.attention_path, precision.attend_in_tower, reference, encoder_args, {}
    )

    head_indices, spans = (torch.tensor(each, device=device) for each in ([3, 0], [[0, 40], [40, 90]]))
    weights_args = (
        sample_normal(2, 4, 64),
        sample_normal(50, 2, 64),
        head_indices,
        segments.key_rows,
        spans,
        50,
    )
    yield build_case(attention_weights, "attention_weights", path, *weights_args)

    def bind_linear(cls: type[Linear]) -> Callable[[Tensor], Tensor]:
        return lambda bias: cls(weight, bias, "gelu")(x)

    for cls in dict.fromkeys((precision.linear, precision.of_tower.linear)):
        yield _OpCase("linear", cls.path, bind_linear(cls), bind_linear(Linear), (sample_normal(3008),), {})


def _check_op(case: _OpCase, tolerance: float) -> OpCheck:
    try:
        outputs = (function(*case.args, **case.kwargs) for function in (case.optimized, case.reference))
        actual, expected = (torch.stack(x) if isinstance(x, tuple) else x for x in outputs)
        error = float((actual.float() - expected.float()).abs().max() / expected.abs().max())
    except Exception as failure:  # One op's failure must not hide the report on the others.
        return OpCheck(
            case.op, case.path, False, None, f"{type(failure).__name__}: {failure}".splitlines()[0]
        )
    if not math.isfinite(error):
        return OpCheck(case.op, case.path, False, None, "the result is NaN or infinite")
    return OpCheck(case.op, case.path, error <= tolerance, error)
