"""Moves a model's parameters out of memory while packed copies are in use."""

import logging
import mmap
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from vabs_fast.models.memory import trim_heap
from vabs_fast.models.snapshot import is_dense, view_bytes, view_sample
from vabs_fast.utils.filesystem import get_cache_directory

log = logging.getLogger(__name__)

_ALIGNMENT = 64


@contextmanager
def offload_parameters(model: nn.Module) -> Iterator[None]:
    """Back the CPU parameters with an unlinked file, and release the pages that the body has read.

    They keep their values and stay writable. The stock code pages in the ones that it uses.
    """
    parameters = [p for p in model.parameters() if is_dense(p) and p.is_cpu and not p.is_shared()]
    parameters.sort(key=Tensor.numel)  # The small ones are read in place, so they should share pages.
    try:
        mapping = _map_parameters(parameters) if parameters else None
    except OSError as error:
        log.warning("The original weights stay in memory beside the packed ones: %s", error)
        mapping = None
    yield
    if mapping:
        samples = [(view, view.copy()) for view in (view_sample(p).numpy() for p in parameters)]
        mapping.madvise(mmap.MADV_DONTNEED)
        # Each call reads the samples. A read fault maps up to megabytes, and a write fault only one page.
        for view, values in samples:
            view[:] = values
        trim_heap()


def _map_parameters(parameters: list[nn.Parameter]) -> mmap.mmap:
    directory = get_cache_directory("offloaded")  # The system's temporary directory is often in memory.
    directory.mkdir(parents=True, exist_ok=True)
    required_bytes = 2 * sum(parameter.nbytes for parameter in parameters)  # Never fill the disk.
    if shutil.disk_usage(directory).free < required_bytes:
        raise OSError(f"{directory} has less than {required_bytes} bytes free")
    offsets = []
    with tempfile.TemporaryFile(dir=directory) as file:
        for parameter in parameters:
            offsets.append(file.seek(-file.tell() % _ALIGNMENT, 1))
            file.write(view_bytes(parameter).numpy().data)
        file.flush()
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    for parameter, offset in zip(parameters, offsets, strict=True):
        with torch.inference_mode(parameter.is_inference()):
            values = torch.frombuffer(mapping, dtype=parameter.dtype, count=parameter.numel(), offset=offset)
            parameter.data = values.view(parameter.shape)
    return mapping
