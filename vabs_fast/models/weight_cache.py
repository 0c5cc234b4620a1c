"""A disk cache of a checkpoint's packed integer layers, which later loads memory-map."""

import logging
import mmap
import os
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
import transformers
from blake3 import blake3

from vabs_fast import __version__, _native
from vabs_fast.ops import linear
from vabs_fast.ops.linear import Activation, Linear
from vabs_fast.utils.filesystem import evict_oldest_files, get_cache_directory, write_atomically

log = logging.getLogger(__name__)

MAX_BYTES = 8 << 30
_FORMAT_VERSION = 2


class WeightCache:
    """The packed layers of one checkpoint. After a read or write error, they are packed again.

    The file is a `torch.save` archive, followed by the archive's digest.
    """

    def __init__(self, checkpoint_key: str, dtype: str) -> None:
        self._path = get_cache_directory("packed") / f"{_compute_file_key(checkpoint_key, dtype)}.pt"
        self._names: dict[int, str] = {}
        self._layers: dict[str, dict[str, Any]] = {}
        self._is_dirty = False
        # Hashing releases the GIL, so the file is verified while the caller loads the checkpoint.
        executor = ThreadPoolExecutor(1)
        self._verification = executor.submit(_verify_digest, self._path)
        executor.shutdown(wait=False)

    def load(self, model: Any) -> None:
        self._names = {id(module): name for name, module in model.named_modules()}
        try:
            self._verification.result()
            self._layers = torch.load(self._path, mmap=True, weights_only=True)
            self._path.touch()  # Eviction is by modification time.
        except (OSError, ValueError, RuntimeError, UnpicklingError) as error:
            log.debug("Cannot use %s: %s", self._path, error)

    def get_or_pack(
        self,
        modules: Sequence[Any],
        activation: Activation,
        linear_class: type[Linear],
        pack: Callable[[], Linear],
    ) -> Linear:
        name = " ".join([*(self._names[id(module)] for module in modules), activation])
        if name not in self._layers:
            self._layers[name], self._is_dirty = vars(pack()), True
        layer = object.__new__(linear_class)  # The constructor would pack the weights again.
        vars(layer).update(self._layers[name])
        return layer

    def save(self) -> None:
        nbytes = sum(layer["weight"].nbytes for layer in self._layers.values())
        if not self._is_dirty or nbytes > MAX_BYTES:
            return
        directory = self._path.parent
        try:
            directory.mkdir(parents=True, exist_ok=True)
            evict_oldest_files(directory, MAX_BYTES - nbytes)
            if shutil.disk_usage(directory).free > 4 * nbytes:  # Never fill the disk.
                write_atomically(self._path, self._write)
        except (OSError, RuntimeError) as error:
            log.debug("Cannot write %s: %s", self._path, error)

    def _write(self, path: Path) -> None:
        torch.save(self._layers, path)
        digest = blake3().update_mmap(path).digest()
        with path.open("ab") as file:
            file.write(digest)


def _verify_digest(path: Path) -> None:
    with (
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapping,
        memoryview(mapping) as content,
    ):
        if blake3(content[: -blake3.digest_size]).digest() != mapping[-blake3.digest_size :]:
            raise ValueError("its content does not match its digest")


def _compute_file_key(checkpoint_key: str, dtype: str) -> str:
    """Return a digest of everything that determines the packed bytes: the weights and the packing code."""
    versions = _FORMAT_VERSION, __version__, transformers.__version__
    instruction_set = torch.cpu.get_capabilities().get("avx512_vnni"), "VABS_AVX2" in os.environ
    digest = blake3(repr((checkpoint_key, versions, dtype, instruction_set)).encode())
    for module in (_native, linear):
        digest.update(Path(str(module.__file__)).read_bytes())
    return digest.hexdigest()[:32]
