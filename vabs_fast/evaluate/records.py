"""Records from tables and JSON as spreadsheets and editors save them, each with its location in the file."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from vabs_fast.errors import InputError, require_extra

type Record = tuple[str, dict[str, Any]]

MAX_FIELD = 1 << 28  # characters: room for a base64 8K PNG
HEADER_WITHIN = 50  # lines, to leave room for a title
_BLANK = re.compile(r"\s*")


@dataclass(frozen=True)
class Unreadable:
    """A cell whose text is not known. It is a fault only if its column is used."""

    cause: str
    value: Any = None  # what the cell stores, such as a date


@contextmanager
def locate_errors(location: object) -> Iterator[None]:
    """Says where a record is malformed."""
    try:
        yield
    except KeyError as error:
        raise InputError(f"{location}: it has no {error}") from None
    except (ValueError, TypeError, IndexError, AttributeError, OSError, csv.Error, RecursionError) as error:
        cause = getattr(error, "strerror", None) or error
        if isinstance(error, UnicodeDecodeError):
            cause = "it is not UTF-8 text; save it as UTF-8 (in a spreadsheet, as CSV UTF-8)"
        raise InputError(f"{location}: {cause}") from None


def normalize_column_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def read_json(path: Path) -> Iterator[Record]:
    """Objects one after another, on a line each or not, or in a list."""
    with locate_errors(path):
        text = path.read_text("utf-8-sig")
    decoder, end, counted, line = json.JSONDecoder(object_pairs_hook=_check_unique), 0, 0, 1
    while (start := _BLANK.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, start), start
        with locate_errors(f"{path}, line {line}"):
            value, end = decoder.raw_decode(text, start)
        entries = enumerate(value, 1) if isinstance(value, list) else [(0, value)]
        for number, entry in entries:
            location = f"{path}, entry {number}" if number else f"{path}, line {line}"
            if not isinstance(entry, dict):
                raise InputError(f"{location}: expected a JSON object, found {entry!r:.40}")
            yield location, entry


def _check_unique(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for name, value in pairs:
        if name in record:
            raise ValueError(f"{name!r} appears twice")
        record[name] = value
    return record


def read_table(path: Path, required: Sequence[Sequence[str]], keeps_names: bool = False) -> Iterator[Record]:
    """The header is the first line with a name for each `required` column, and it shows the separator."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FIELD))
    with locate_errors(path):
        file = path.open(encoding="utf-8-sig", newline="")
    with file:
        with locate_errors(path):
            above, separator, header = _find_header(file, required)
        names = list(map(normalize_column_name, header))
        keys = [cell.strip() for cell in header] if keeps_names else names
        rows = csv.reader(file, delimiter=separator, strict=True, skipinitialspace=True)
        while True:
            with locate_errors(location := f"{path}, line {above + rows.line_num + 1}"):
                if (cells := next(rows, None)) is None:
                    return
                if any(cell.strip() for cell in cells[len(names) :]):
                    raise ValueError(
                        f"it has more cells than the header; quote text that holds {separator!r}"
                    )
            is_header = (
                all(len(cell) < 100 for cell in cells) and list(map(normalize_column_name, cells)) == names
            )
            if any(cell.strip() for cell in cells) and not is_header:
                yield location, {key: cell.strip() for key, cell in zip(keys, cells, strict=False) if key}


def _find_header(file: IO[str], required: Sequence[Sequence[str]]) -> tuple[int, str, list[str]]:
    for number in range(1, HEADER_WITHIN + 1):
        line = file.readline(1 << 16)
        for separator in ",;\t|":
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            if parse_header(cells, required):
                return number, separator, cells
    raise build_header_error(required)


def parse_header(cells: Iterable[str], required: Sequence[Sequence[str]]) -> list[str] | None:
    """The column names, if this row has one of the spellings of each required column."""
    names = [normalize_column_name(cell) for cell in cells]
    if not all(set(spellings) & set(names) for spellings in required):
        return None
    _check_unique([(name, None) for name in names if name])
    return names


def build_header_error(required: Sequence[Sequence[str]]) -> ValueError:
    return ValueError(f"no header row names the columns {' and '.join(each[0] for each in required)}")


def read_parquet(path: Path) -> Iterator[Record]:
    """Reads a row at a time, since each may hold a large image."""
    require_extra("pyarrow", "eval", "reading parquet")
    import pyarrow.parquet

    with locate_errors(path):
        file = pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
        for number, batch in enumerate(file.iter_batches(batch_size=1), 1):
            yield (
                f"{path}, row {number}",
                {normalize_column_name(k): v for k, v in batch.to_pylist()[0].items()},
            )
