"""The results file: one JSON line an item, safe to kill the writer of at any moment."""

import json
import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from vabs_fast.errors import InputError
from vabs_fast.utils.filesystem import check_writable, translate_write_errors

FORMAT_VERSION = 1

type Line = dict[str, Any]

# A sync takes milliseconds. An unsynced line survives a killed process, though not a power failure.
_SYNC_INTERVAL_SECONDS = 1
_OPENING = b'{"format_version": '
_COSTS = ("views", "tokens", "seconds")


def read_results(path: Path) -> list[Line]:
    return _read(path)[0]


def get_fingerprint_version(line: Line) -> int:
    return line.get("fingerprint_version", 1)


def _read(path: Path) -> tuple[list[Line], int]:
    """Returns the whole lines, and the offset at which they end. A half-written line may follow it."""
    lines: list[Line] = []
    end = 0
    try:
        with path.open("rb") as file:
            # An editor may have saved the file with CR line ends.
            raw_lines = (raw for chunk in file for raw in chunk.splitlines(keepends=True))
            for number, raw in enumerate(raw_lines, 1):
                if raw.strip():
                    try:
                        line = json.loads(raw)
                    except (ValueError, RecursionError):
                        if _is_half_written(raw):
                            break
                        line = None
                    lines.append(_validate_line(line, f"{path}, line {number}"))
                end += len(raw)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len({line["id"] for line in lines}) < len(lines) or any(
        x["settings"] != lines[0]["settings"] for x in lines
    ):
        raise InputError(f"{path} holds more than one run")
    return lines, end


def _is_half_written(raw: bytes) -> bool:
    """Return whether `raw` can be the start of one line. Resuming deletes it, so it must not hold several."""
    is_single = raw.count(_OPENING) <= 1  # Inside a string, the quotes of `_OPENING` would be escaped.
    return is_single and not raw.endswith((b"\n", b"\r")) and _OPENING.startswith(raw[: len(_OPENING)])


def _validate_line(line: Any, location: str) -> Line:
    if isinstance(line, dict) and line.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise InputError(
            f"{location}: format {line['format_version']} is from a later release; upgrade vabs_fast"
        )
    if not _is_valid_line(line):
        raise InputError(f"{location}: this is not a line of `vabs eval` results")
    return line


def _is_valid_line(line: Any) -> bool:
    try:
        texts = [line[name] for name in ("id", "fingerprint", "category")]
        texts += [line["settings"][name] for name in ("model", "mode")]
        texts += [line.get(name) or "" for name in ("stop_reason", "media_digest")]
        figures = [line[name] for name in ("hit", "agreement") if line[name] is not None]
        figures += [line["format_version"], *(episode["calls"] for episode in line.get("episodes", ()))]
        figures += [] if line["error"] else [line["stats"][name] for name in _COSTS]
        # Lines from earlier releases have no tile count and no confidence.
        figures += [] if line["error"] else [line["stats"].get("tiles", 0)]
        shares = [share for share in (line["correct"], line.get("confidence")) if share is not None]
        in_range = all(0 <= share <= 1 for share in shares) and all(abs(n) < 2**63 for n in figures)
    except (KeyError, TypeError):
        return False
    return in_range and all(isinstance(text, str) for text in texts)


class ResultsFile:
    """Nothing on disk changes until `begin`, so a refused run leaves the file as it was."""

    def __init__(self, path: Path, retry_failed: bool) -> None:
        self.path = path
        self._all, self._end = _read(path) if path.exists() else ([], 0)
        self.lines = [line for line in self._all if not (retry_failed and line["error"])]
        self._sync_time, self._has_unsynced_lines = -math.inf, False

    def require_same(self, settings: Line, defaults: Line) -> Line:
        """Returns the settings to write. A file from before a setting existed was made with its default."""
        written = self.lines[0]["settings"] if self.lines else settings
        before = defaults | written
        changes = [
            f"{k} was {before.get(k)!r} and is now {v!r}" for k, v in settings.items() if before.get(k) != v
        ]
        if changes:
            raise InputError(
                f"{self.path} was made with other settings ({'; '.join(changes)}): use another --out"
            )
        return written

    def begin(self) -> None:
        if len(self.lines) < len(self._all):
            draft = self.path.with_name(self.path.name + ".part")
            _write(draft, "wb", b"".join(map(_encode_line, self.lines)))
            draft.replace(self.path)
            return
        with translate_write_errors(self.path), self.path.open("a+b") as file:
            file.truncate(self._end)
            file.seek(max(0, self._end - 1))
            if file.read(1) not in (b"", b"\n"):  # the last line is whole but for its line break
                file.write(b"\n")

    def add(self, fields: Line) -> None:
        line = {"format_version": FORMAT_VERSION, **fields}
        with translate_write_errors(self.path), self.path.open("ab") as file:
            file.write(_encode_line(line))
        self.lines.append(line)
        self._has_unsynced_lines = True
        if time.monotonic() >= self._sync_time + _SYNC_INTERVAL_SECONDS:
            self.sync_lines()

    def sync_lines(self) -> None:
        if self._has_unsynced_lines:
            _write(self.path, "ab", b"")
            self._sync_time, self._has_unsynced_lines = time.monotonic(), False


def _encode_line(line: Line) -> bytes:
    return json.dumps(line, allow_nan=False).encode() + b"\n"


def _write(path: Path, mode: str, data: bytes) -> None:
    with translate_write_errors(path), path.open(mode) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def open_results(path: Path, retry_failed: bool) -> Iterator[ResultsFile]:
    """Holds a lock that the system releases if the process dies."""
    lock = FileLock(path.with_name(f".{path.name}.lock"), timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"another run is writing {path}") from None
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    try:
        check_writable(path)
        results = ResultsFile(path, retry_failed)
        try:
            yield results
        finally:
            results.sync_lines()
    finally:
        lock.release()
