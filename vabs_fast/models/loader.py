"""Reads a model and its processor from a hub name or a directory."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor
from transformers.utils import cached_file, find_adapter_config_file

from vabs_fast.errors import InputError, describe_import_error, require_extra
from vabs_fast.models.adapters import adapts_only_linears, unwrap_peft_model
from vabs_fast.models.base import Architecture
from vabs_fast.models.checkpoint import disable_remote_code_prompt, resolve_checkpoint
from vabs_fast.models.decoder import Decoder
from vabs_fast.models.memory import build_out_of_memory_error, is_out_of_memory
from vabs_fast.models.registry import ARCHITECTURES
from vabs_fast.models.weights import has_plain_weight, is_quantized
from vabs_fast.ops.precision import Precision

log = logging.getLogger(__name__)

CUDA_MODEL = "Qwen/Qwen3-VL-2B-Instruct"
CPU_MODEL = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"


def resolve_model_name(source: str | os.PathLike[str] | None, precision: Precision) -> str:
    if source is None:
        source = CUDA_MODEL if precision.device.type == "cuda" else CPU_MODEL
        log.info("No model was specified; using %s", source)
    return os.fspath(source)


def find_unquantized_architecture(model: Any) -> type[Architecture] | None:
    return None if is_quantized(model) else find_architecture(model)


def find_architecture(model: Any) -> type[Architecture] | None:
    config, architecture = model.config, ARCHITECTURES.get(model.config.model_type)
    if not (
        architecture and architecture.supports_config(config) and Decoder.supports_config(config.text_config)
    ):
        return None
    if not adapts_only_linears(model):
        return None
    # The engine calls quantized linear layers, but reads these modules' weights directly.
    unwrapped_modules = [
        module for module in model.modules() if isinstance(module, nn.Embedding | nn.Conv2d | nn.Conv3d)
    ]
    return (
        architecture
        if all(map(has_plain_weight, [*unwrapped_modules, model.get_output_embeddings()]))
        else None
    )


def get_adapter_base(name: str) -> str | None:
    """Return the name of an adapter's base model, or None if `name` is not an adapter."""
    return _read_adapter_base(resolve_checkpoint(name))


def _read_adapter_base(source: str) -> str | None:
    adapter = find_adapter_config_file(source)
    return json.loads(Path(adapter).read_bytes())["base_model_name_or_path"] if adapter else None


def read_model(name: str, dtype: torch.dtype, device: torch.device | None = None) -> tuple[Any, Any]:
    """Return the transformers model and its processor. An adapter is merged only if `dtype` is float32.

    The layout of quantized weights depends on the device, so they are loaded directly onto `device`.
    """
    source = resolve_checkpoint(name)
    if (base := _read_adapter_base(source)) is None:
        model = _read_weights(source, device)
        model.name_or_path = model.config.name_or_path = name  # An adapter trained on it records this.
        return model, _read_processor(source)
    require_extra("peft", "lora", "a LoRA adapter")
    from peft import PeftModel

    with translate_load_errors(base):
        model, processor = read_model(base, torch.float32, device)
    if cached_file(source, "processor_config.json", _raise_exceptions_for_missing_entries=False):
        processor = _read_processor(source)
    return unwrap_peft_model(PeftModel.from_pretrained(model, source, torch_device="cpu"), dtype), processor


def _read_weights(source: str, device: torch.device | None) -> Any:
    config = AutoConfig.from_pretrained(source, trust_remote_code=False)
    device_map = device if getattr(config, "quantization_config", None) else None
    # In the checkpoint's own dtype, the file is memory-mapped instead of copied.
    loaded: Any = AutoModelForImageTextToText.from_pretrained(
        source,
        config=config,
        dtype="auto",
        device_map=device_map,
        output_loading_info=True,
        trust_remote_code=False,
    )
    model, loading_info = loaded
    # transformers ignores an unknown method, and loads the weights without their scales.
    if is_quantized(model) and not getattr(model, "is_quantized", False):
        raise ValueError("transformers does not know how it is quantized: use its unquantized release")
    if missing := sorted(loading_info["missing_keys"]):
        raise ValueError(f"the checkpoint lacks {len(missing)} weights, such as {missing[0]}")
    return model


def _read_processor(source: str) -> Any:
    with disable_remote_code_prompt():
        return AutoProcessor.from_pretrained(source, trust_remote_code=False)


@contextmanager
def translate_load_errors(name: str) -> Iterator[None]:
    """Convert a failure to read model `name` into a one-line error that states the cause."""
    try:
        yield
    except ImportError as error:
        raise InputError(f"cannot load model {name}: {describe_import_error(error)}") from error
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        if is_out_of_memory(error):
            raise build_out_of_memory_error(torch.device("cpu")) from error
        cause = str(error).strip().partition("\n")[0]
        if not Path(name).exists() and (name.startswith((".", "/", "~")) or name.count("/") > 1):
            cause = "there is no such directory"
        elif "custom code" in cause:
            release = f"{Path(name).name if Path(name).exists() else name}-hf"
            cause = f"its own code is never run: use its transformers release, such as {release}"
        raise InputError(f"cannot load model {name}: {cause}") from error
