"""The two halves of a benchmark: one to tune on, and one to report."""

import hashlib
from pathlib import Path

from vabs_fast.errors import InputError

SPLITS = ("tune", "report")


def check_split(split: str) -> None:
    if split not in SPLITS:
        raise InputError(f"the splits are {' and '.join(SPLITS)}, not {split!r}")


def compute_split(file: Path) -> str:
    """The half that a file is in. Only its name counts, so moving or adding files changes nothing."""
    digest = hashlib.sha256(file.name.encode(errors="surrogatepass")).digest()
    return SPLITS[digest[0] % len(SPLITS)]
