"""Runs test_native.py on the extension that `make test-sanitized` built under the directory given."""

import ctypes
import sys
from pathlib import Path

import pytest
import torch

import vabs_fast

if __name__ == "__main__":
    directory, *arguments = sys.argv[1:]
    vabs_fast.__path__.insert(0, str(Path(directory, "vabs_fast").absolute()))
    from vabs_fast import _native

    built, tensor = Path(_native.__file__).read_bytes(), torch.empty(5)
    assert b"__asan_report" in built, f"{_native.__file__} was built without the sanitizers"
    assert "simulated-cuda" in _native.image_paths(), "the CUDA kernels would not be tested"
    past_the_end = ctypes.c_void_p(tensor.data_ptr() + tensor.nbytes)
    assert ctypes.CDLL(None).__asan_address_is_poisoned(past_the_end), "torch's allocator hides overruns"
    # A sanitizer ends the process, and its report would be lost with pytest's capture.
    options = ["-q", "--capture=sys", "--noconftest", "-p", "no:cacheprovider"]
    sys.exit(pytest.main([*options, "tests/ops/test_native.py", *arguments]))
