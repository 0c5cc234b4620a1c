"""Chooses between an op's kernels and its plain torch definition."""

from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vabs_fast import _native
from vabs_fast.utils.nested import list_tensors, map_tensors


@cache
def uses_triton(device: torch.device | str) -> bool:
    """Whether ops on `device` launch Triton kernels. Triton supports Ampere and newer."""
    return (
        torch.device(device).type == "cuda"
        and torch.cuda.is_available()
        and find_spec("triton") is not None
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )


def takes_kernel(first: Tensor, *others: Tensor | None) -> bool:
    """Whether a call on these inputs goes to Triton. The kernels have no backward pass and no empty grid."""
    return _is_inference(first, *others) and uses_triton(first.device)


def takes_custom_op(first: Tensor, *others: Tensor | None) -> bool:
    """Whether a call is being traced. One that needs gradients is traced through its plain definition."""
    return torch.compiler.is_compiling() and _is_inference(first, *others)


def takes_native(first: Tensor, *others: Tensor | None) -> bool:
    """Whether a call on these inputs goes to a float32 C++ kernel."""
    return first.is_cpu and first.dtype == torch.float32 and _is_inference(first, *others)


def _is_inference(first: Tensor, *others: Tensor | None) -> bool:
    learning = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (first, *others))
    return first.numel() > 0 and not learning


def check_tensor(
    name: str, tensor: Tensor | None, shape: tuple[int, ...], device: torch.device, dtype: torch.dtype | None
) -> None:
    """Rejects an operand that a kernel would misread. None passes; so does any dtype if `dtype` is None."""
    if tensor is None:
        return
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}, not {tuple(tensor.shape)}")
    if tensor.device != device:
        raise ValueError(f"{name} must be on {device}, not {tensor.device}")
    if dtype is not None and tensor.dtype != dtype:
        raise ValueError(f"{name} must be {dtype}, not {tensor.dtype}")


def check_floats(name: str, tensor: Tensor, *axes: str) -> None:
    """Rejects anything but a floating-point tensor with one dimension for each named axis."""
    if tensor.ndim != len(axes) or not tensor.is_floating_point():
        raise ValueError(
            f"{name} must be a floating-point ({', '.join(axes)}) tensor, "
            f"not {tensor.dtype} of shape {tuple(tensor.shape)}"
        )


def upload(
    values: Sequence[Any] | np.ndarray, device: torch.device, dtype: torch.dtype = torch.int64
) -> Tensor:
    """Host values as a tensor on `device`, without waiting for the device."""
    if torch.compiler.is_compiling():
        return torch.tensor(values, dtype=dtype, device=device)
    host = torch.as_tensor(values, dtype=dtype, device="cpu")
    if device.type != "cuda":
        # On MPS, a copy that does not wait may read the host tensor after it has been freed.
        return host.to(device, non_blocking=device.type != "mps")
    if torch.cuda.is_current_stream_capturing():
        # A captured copy would reread freed host memory on replay; a fill keeps its value in the graph.
        fills = [torch.full((), value, dtype=dtype, device=device) for value in host.flatten().tolist()]
        return torch.stack(fills).view(host.shape)
    # From pageable memory, a large copy first waits for the stream.
    return host.pin_memory().to(device, non_blocking=True)


def upload_all(arrays: Sequence[np.ndarray], device: torch.device) -> list[Tensor]:
    """Several integer arrays with one copy, since on a GPU each copy costs the host as much as a kernel."""
    tensors = [torch.from_numpy(array) for array in arrays]
    if device.type != "cuda":
        return [upload(array, device, tensor.dtype) for array, tensor in zip(arrays, tensors, strict=True)]
    # Each starts at a multiple of 16 bytes, as the kernels are compiled to expect.
    starts = list(accumulate((-(-array.nbytes // 16) * 16 for array in arrays), initial=0))
    packed = np.empty(starts[-1], np.uint8)
    for array, start in zip(arrays, starts, strict=False):
        packed[start : start + array.nbytes] = array.reshape(-1).view(np.uint8)
    moved = upload(packed, device, torch.uint8)
    return [
        moved[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        for tensor, start in zip(tensors, starts, strict=False)
    ]


def download_all[Tree](tree: Tree) -> Tree:
    """Return nested containers with their tensors on the host, after one copy and one synchronization."""
    tensors = [tensor.flatten() for tensor in list_tensors(tree)]
    if all(tensor.is_cpu for tensor in tensors):
        return tree
    pieces = iter(torch.cat(tensors).cpu().split(list(map(len, tensors))))
    return map_tensors(lambda tensor: next(pieces).view(tensor.shape).to(tensor.dtype), tree)


def release_cpu_threads() -> None:
    """Ends the calling thread's OpenMP team, which starts again when it is needed.

    GNU OpenMP counts idle teams too. Once they outnumber the cores it sleeps at every barrier, so a thread
    that has finished with the model would slow down the next one to run it.
    """
    if torch.get_num_threads() > 1:  # A forked child runs on one, and would wait for its parent's team.
        _native.release_team()
