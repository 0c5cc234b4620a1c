"""Allocator tuning, and translation of out-of-memory errors."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from vabs_fast.errors import InputError, ModelError, describe_import_error


def raise_malloc_thresholds() -> None:
    """Until glibc has freed a larger block, it unmaps each layer's buffers and faults them in again."""
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")  # glibc's limit; the pages are never touched


def trim_heap() -> None:
    """Return freed blocks to the system. glibc keeps those that lie below a live one."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)


def is_out_of_memory(error: Exception) -> bool:
    # The CPU and MPS allocators raise RuntimeError.
    messages = "can't allocate memory", "MPS backend out of memory"
    has_message = isinstance(error, RuntimeError) and any(message in str(error) for message in messages)
    return has_message or isinstance(error, torch.OutOfMemoryError | MemoryError)


def build_out_of_memory_error(device: torch.device) -> ModelError:
    return ModelError(f"out of memory on {device}: lower view_tokens or cache_bytes, or use a smaller model")


@contextmanager
def translate_run_errors(device: torch.device) -> Iterator[None]:
    """Convert the errors of a forward pass that a user can fix."""
    try:
        yield
    except ImportError as error:  # A quantized layer imports its kernels on its first call.
        raise InputError(f"cannot run the model: {describe_import_error(error)}") from error
    except Exception as error:
        if is_out_of_memory(error):
            raise build_out_of_memory_error(device) from error
        raise
