"""Benchmarks. They ignore the user's results of `vabs calibrate`, which would change what they measure."""

import os
from pathlib import Path

os.environ["XDG_DATA_HOME"] = str(Path(__file__).absolute().parents[1] / "build" / "data")
