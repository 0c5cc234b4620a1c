"""Loads a model on stock transformers, as the baseline of a benchmark."""

import torch

from vabs_fast.backends.huggingface.unshared import UnsharedEngine
from vabs_fast.backends.local import LocalBackend
from vabs_fast.models.loader import read_model, resolve_model_name, translate_load_errors
from vabs_fast.models.memory import translate_run_errors
from vabs_fast.models.weights import cast_weights, compute_fingerprint, is_quantized
from vabs_fast.ops.linear import Int16Linear
from vabs_fast.ops.precision import Precision
from vabs_fast.reasoner import Reasoner


def select_stock_dtype(precision: Precision) -> torch.dtype:
    """Return the fastest torch dtype that is comparable to `precision`. Torch has no integer arithmetic."""
    has_bfloat16 = torch.cpu.get_capabilities().get("avx512_bf16")
    return torch.bfloat16 if issubclass(precision.linear, Int16Linear) and has_bfloat16 else precision.dtype


def load_stock(source: str | None, device: str | None, dtype: str | None) -> Reasoner:
    """Return a reasoner that runs each prompt through the stock processor, and `forward` or `generate`."""
    precision = Precision.choose(device, dtype)
    name, stock_dtype = resolve_model_name(source, precision), select_stock_dtype(precision)
    with translate_load_errors(name):
        model, processor = read_model(name, stock_dtype, precision.device)
    with translate_run_errors(precision.device):
        if not is_quantized(model):
            cast_weights(model, stock_dtype)
        engine = UnsharedEngine(model.to(precision.device), processor)
    engine.description = f"{str(model.dtype).removeprefix('torch.')}, stock transformers"
    backend = LocalBackend(engine, name, compute_fingerprint(model.parameters()))
    backend.detect_thinking()
    return Reasoner(backend)
