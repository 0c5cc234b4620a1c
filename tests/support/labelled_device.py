"""A fake GPU: CPU tensors that are labelled `cuda:0`. Unlike meta tensors, they have values."""

import weakref

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
_LABELS = {"device": CUDA, "is_cuda": True, "is_cpu": False}
_GPU_STORAGES = weakref.WeakSet()  # Global, because the package may cache a tensor from an earlier test.
_READS = {"tolist", "item", "__int__", "__float__", "__bool__", "__index__"}
_MAY_MIX = {"__getitem__", "__setitem__", "copy_"}


class LabelledDevice(TorchFunctionMode):
    """Rejects mixed-device operations, and counts synchronizations and device-to-host bytes."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.waits = self.bytes_read = 0
        return_values = {
            "get_device_capability": (7, 5),  # It has neither Triton nor CUDA graphs.
            "get_arch_list": ["sm_75"],
            "is_current_stream_capturing": False,
            "current_stream": None,  # Stages are then timed on the host.
            "mem_get_info": (1 << 25, 1 << 25),
            "memory_reserved": 0,
            "memory_allocated": 0,
        }
        for name, value in return_values.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)

    def is_on_gpu(self, x):
        return isinstance(x, torch.Tensor) and x.untyped_storage() in _GPU_STORAGES

    def _label(self, result):
        _GPU_STORAGES.update(x.untyped_storage() for x in tree_leaves(result) if isinstance(x, torch.Tensor))
        return result

    def _read(self, x):
        self.waits, self.bytes_read = self.waits + 1, self.bytes_read + x.nbytes

    def _move(self, x, device, dtype):
        if device is None or (device.type == "cuda") == self.is_on_gpu(x):
            moved = x.to(dtype or x.dtype)
            return self._label(moved) if self.is_on_gpu(x) else moved
        copy = x.to(dtype or x.dtype, copy=True)
        if device.type == "cuda":
            return self._label(copy)
        self._read(x)
        return copy

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__, dict(kwargs or {})
        if name == "__get__" and self.is_on_gpu(args[0]) and func.__self__.__name__ in _LABELS:
            return _LABELS[func.__self__.__name__]
        if name in ("_has_compatible_shallow_copy_type", "__set__"):  # `Module.to` replaces `parameter.data`.
            return func(*args)
        if name == "pin_memory":
            return args[0]
        if name in ("to", "cpu"):
            device, dtype, *_ = torch._C._nn._parse_to(*args[1:], **kwargs) if name == "to" else (CPU, None)
            return self._move(args[0], device, dtype)
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        is_on_device = any(map(self.is_on_gpu, tensors))
        if is_on_device and name in ("numpy", "__array__"):
            raise TypeError("a tensor on the device cannot become an array")
        if is_on_device and name in _READS:
            self._read(args[0])
        is_indexed_from_host = name in _MAY_MIX and (self.is_on_gpu(args[0]) or name == "copy_")
        if (
            is_on_device
            and not is_indexed_from_host
            and any(x.ndim and not self.is_on_gpu(x) for x in tensors)
        ):
            raise RuntimeError(f"{name} was given tensors on two devices")
        if name != "device" and kwargs.get("device") is not None:
            is_on_device = torch.device(kwargs["device"]).type == "cuda"
            kwargs["device"] = CPU if is_on_device else kwargs["device"]
        result = func(*args, **kwargs)
        return self._label(result) if is_on_device and name != "copy_" else result
