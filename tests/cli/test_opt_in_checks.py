"""`vabs doctor` on the opt-in GPU paths. On a CPU, only the inputs and the reporting are tested."""

from unittest.mock import MagicMock

import pytest
import torch

from vabs_fast.cli import diagnostics
from vabs_fast.media import jpeg_gpu
from vabs_fast.ops.precision import Precision


@pytest.mark.parametrize("is_enabled", [False, True])
def test_broken_path_fails_the_report_only_if_it_is_enabled(monkeypatch, device, is_enabled):
    monkeypatch.setenv(jpeg_gpu.GPU_JPEG_VARIABLE, str(int(is_enabled)))
    monkeypatch.setattr(jpeg_gpu, "decode_on_gpu", MagicMock(side_effect=RuntimeError("no nvJPEG")))
    if device.type == "cpu":
        monkeypatch.setattr(diagnostics, "supports_float8", lambda _: True)
    with torch.inference_mode():
        checks = list(diagnostics.check_opt_in_paths(Precision.choose(device, "bfloat16")))
    report = diagnostics.DiagnosticReport({}, str(device), "bfloat16", [], [], checks)
    assert report.ok != is_enabled
    (line,) = (line for line in str(report).splitlines() if "FAILED" in line)
    assert line.endswith("no nvJPEG; on" if is_enabled else "no nvJPEG; off (enable with VABS_GPU_JPEG=1)")
