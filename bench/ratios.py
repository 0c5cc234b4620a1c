"""Prints a line for each group in pytest-benchmark's JSON: our median time, and the others' ratios to it."""

import json
import sys
from collections import defaultdict
from pathlib import Path


def rows(path: Path) -> list[tuple[str, str]]:
    groups: dict[str, dict[str, float]] = defaultdict(dict)
    for run in json.loads(path.read_bytes())["benchmarks"]:
        form = run["params"].get("form") or run["params"]["library"]
        groups[run["group"]][form] = run["stats"]["median"]
    table = []
    for group, medians in groups.items():
        ours = medians.pop("ours", None)
        cells = [f"ours {format_duration(ours)}" if ours else "ours FAILED"]
        cells += [
            f"{form} {format_duration(s)}" + (f" ({s / ours:.1f}x)" if ours else "")
            for form, s in medians.items()
        ]
        table.append((group, ", ".join(cells)))
    return table


def format_duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def show(table: list[tuple[str, str]]) -> None:
    width = max((len(name) for name, _ in table), default=0)
    print("", *(f"{name:{width}}  {text}" for name, text in table), sep="\n")


if __name__ == "__main__":
    show(rows(Path(sys.argv[1])))
