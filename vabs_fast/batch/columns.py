"""Converts a journal line to a row's output columns, and decides which cells need review."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from vabs_fast.batch.crops import Evidence, save_crops
from vabs_fast.batch.rows import Row
from vabs_fast.batch.tables import XLSX_MAX_TEXT_LENGTH, Cell, is_cut_in
from vabs_fast.evaluate.results import Line
from vabs_fast.media import is_video

_MIN_CONFIDENCE = 0.5  # Below this, an answer is more likely wrong than right.
_TRUNCATED_REASON = "The answer reached its length limit."
_CELL_LIMIT_REASON = f"A text was cut at Excel's limit of {XLSX_MAX_TEXT_LENGTH:,} characters."


class OutputLayout(NamedTuple):
    path: Path
    field_names: Sequence[str]  # empty without a schema
    crop_directory: Path | None


def build_columns(row: Row, line: Line, layout: OutputLayout) -> list[tuple[str, Cell]]:
    """Return each column's name and cell. The names depend only on `layout`, and a field may repeat one.

    Keys may be absent from `line`, since it may be from an earlier release, a failure or a skipped file.
    """
    fields = {name: line.get("fields", {}).get(name, {}) for name in layout.field_names}
    values = {name: field.get("value") for name, field in fields.items()} or {"answer": line.get("answer")}
    is_cut = any(is_cut_in(layout.path, value) for value in (line.get("answer"), *row.cells.values()))
    reasons = {
        name: " ".join(
            [
                *(_list_field_reasons(fields[name]) if fields else _list_answer_reasons(line)),
                *([_CELL_LIMIT_REASON] if is_cut_in(layout.path, value) else []),
            ]
        )
        for name, value in values.items()
    }
    links: dict[str, str] = {}
    if layout.crop_directory and row.item and not line["error"]:
        evidence = {name: _get_evidence(line, fields.get(name)) for name in values}
        evidence = {name: each for name, each in evidence.items() if each.boxes or reasons[name]}
        paths = save_crops(row.item, evidence, layout.crop_directory)
        links = {name: _get_link(path, layout.path) for name, path in paths.items()}
    cells = {name: Cell(value, reasons[name] or None, links.get(name)) for name, value in values.items()}
    is_truncated = is_cut or any(field.get("truncated") for field in fields.values()) or line.get("truncated")

    # The columns up to the confidences keep the order of release 0.1.0.
    columns: list[tuple[str, Any]] = [
        *cells.items(),
        *([("answer", line.get("answer"))] if fields else []),
        ("confidence", _round_confidence(line.get("confidence"))),
        ("box", line.get("boxes") or None),
        ("page", _get_page_number(row, line)),
        ("error", Cell(line["error"], review_reason=line["error"] if row.item else None)),
        *(
            (f"{name}_confidence", _round_confidence(field.get("confidence")))
            for name, field in fields.items()
        ),
        ("needs_review", any(reasons.values()) or bool(line["error"]) if row.item else None),
        ("truncated", is_truncated),
        ("missing", line.get("missing") or None),
        ("stop_reason", line.get("stop_reason")),
        *((f"{name}_review", cell.review_reason) for name, cell in cells.items()),
        *((f"{name}_text", field.get("text")) for name, field in fields.items()),
        *(
            (f"{name}_crop", Cell(links.get(name), link=links.get(name)))
            for name in cells
            if layout.crop_directory
        ),
    ]
    return [(name, value if isinstance(value, Cell) else Cell(value)) for name, value in columns]


def _list_field_reasons(field: dict[str, Any]) -> list[str]:
    if field and "needs_review" not in field:
        return ["An earlier release read this value without checking it against the page."]
    if field.get("needs_review"):
        return [field["review_reason"]]
    return [_TRUNCATED_REASON] if field.get("truncated") else []


def _list_answer_reasons(line: Line) -> list[str]:
    confidence, missing = line.get("confidence"), line.get("missing") or []
    conditions = {
        _TRUNCATED_REASON: line.get("truncated"),
        f"Not found: {', '.join(missing)}.": missing,
        "The search stopped at its latency budget.": line.get("stop_reason") == "latency_budget",
        f"The confidence is below {_MIN_CONFIDENCE:.0%}.": confidence is not None
        and confidence < _MIN_CONFIDENCE,
    }
    return [reason for reason, applies in conditions.items() if applies]


def _get_evidence(line: Line, field: dict[str, Any] | None) -> Evidence:
    """Return the field's box, or with no field, the boxes in the first picture that has any."""
    if field is not None:
        return Evidence(field.get("place", 0), (tuple(field["box"]),) if field.get("box") else ())
    positions = line["found_in"] or {}
    position = next(iter(positions.values()), 0)
    return Evidence(
        position, tuple(tuple(line["boxes"][name]) for name in positions if positions[name] == position)
    )


def _get_link(path: Path, table_path: Path) -> str:
    """Return a relative path, which stays valid when the table and its crops are moved together."""
    return path.resolve().relative_to(table_path.parent.resolve(), walk_up=True).as_posix()


def _get_page_number(row: Row, line: Line) -> float | None:
    """Return the first box's page or image, from 1, or its timestamp in a video."""
    position = next(iter((line.get("found_in") or {}).values()), None)
    if position is None or row.item is None or is_video(row.item.files[0]):
        return position
    return int(position) + 1


def _round_confidence(confidence: float | None) -> float | None:
    return None if confidence is None else round(confidence, 3)
