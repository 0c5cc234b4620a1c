"""Counts the writes to a CPU storage through NumPy or DLPack, which torch does not see.

`Tensor.numpy` and `Tensor.__dlpack__` are wrapped to notice each export of a tracked storage. Only an
exported storage is hashed: at the export, and then at each check until its last alias has been freed.
"""

import functools
import threading
import weakref
from typing import Any

import torch
from blake3 import blake3
from torch import Tensor, UntypedStorage

_TRACKER_NAME = "_vabs_export_tracker"  # an attribute of the storage, which all of its tensors share
_STOCK_NUMPY, _STOCK_DLPACK = Tensor.numpy, Tensor.__dlpack__
_lock = threading.RLock()


class ExportTracker:
    def __init__(self, storage: UntypedStorage) -> None:
        self._storage = weakref.ref(storage)
        self._aliases: list[weakref.ref[Any]] = []
        self._digest, self._write_count = b"", 0

    def add_alias(self, alias: object) -> None:
        with _lock:
            if not self._aliases:
                self._digest = self._compute_digest()
            self._aliases = [*self._list_live_aliases(), weakref.ref(alias)]

    def count_writes(self) -> int:
        """Return the number of checks that have found changed bytes."""
        if self._aliases:
            with _lock:
                aliases, digest = self._list_live_aliases(), self._compute_digest()
                self._write_count += digest != self._digest
                self._aliases, self._digest = aliases, digest
        return self._write_count

    def _list_live_aliases(self) -> list[weakref.ref[Any]]:
        return [alias for alias in self._aliases if alias() is not None]

    def _compute_digest(self) -> bytes:
        if (storage := self._storage()) is None:
            return b""
        content = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
        return blake3(_STOCK_NUMPY(content).data).digest()


def track_exports(tensor: Tensor) -> ExportTracker:
    Tensor.numpy, Tensor.__dlpack__ = _export_numpy, _export_dlpack  # type: ignore[method-assign,assignment]
    storage = tensor.untyped_storage()
    return vars(storage).setdefault(_TRACKER_NAME, ExportTracker(storage))


def _record_export(tensor: Tensor, alias: object) -> None:
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    if is_plain and (tracker := getattr(tensor.untyped_storage(), _TRACKER_NAME, None)):
        tracker.add_alias(alias)


@functools.wraps(_STOCK_NUMPY)
def _export_numpy(tensor: Tensor, **options: Any) -> Any:
    array = _STOCK_NUMPY(tensor, **options)
    _record_export(tensor, array)
    return array


@functools.wraps(_STOCK_DLPACK)
def _export_dlpack(tensor: Tensor, **options: Any) -> Any:
    # The consumer keeps the exported tensor alive, so a new one has the alias's lifetime.
    exported = tensor if tensor.requires_grad else tensor.detach()
    capsule = _STOCK_DLPACK(exported, **options)
    _record_export(tensor, exported)
    return capsule
