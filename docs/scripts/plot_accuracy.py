"""Plot the "Real images" table of docs/benchmarks.md for the README: `python -m docs.scripts.plot_accuracy`.

The table needs the columns `direct`, with a score, and `low`, `medium` and `high`, with "SCORE at COST".
A row's name ends at its first comma or bracket, and the row that starts with "Mean" is highlighted.
"""

import re
from pathlib import Path
from typing import NamedTuple

DOCS_DIRECTORY = Path(__file__).parents[1]
EFFORTS = ("low", "medium", "high")


class Series(NamedTuple):
    name: str
    direct_score: float
    scores: tuple[float, ...]  # by effort
    costs: tuple[float, ...]  # by effort, as fractions of direct inference's cost


def parse_table(page: str) -> list[Series]:
    table = re.search(r"^#+ Real images$.*?((?:^\|[^\n]*\n)+)", page, re.MULTILINE | re.DOTALL)[1]
    header, _, *rows = (
        [cell.strip() for cell in re.sub("[*`]", "", line).split("|")[1:-1]] for line in table.splitlines()
    )
    series = []
    for row in rows:
        cells = dict(zip(header, row, strict=True))
        scores, costs = zip(*(map(float, cells[effort].split(" at ")) for effort in EFFORTS), strict=True)
        series.append(Series(re.split("[,(]", row[0])[0].strip(), float(cells["direct"]), scores, costs))
    return series


def plot_series(series: list[Series], output_path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.axvline(1, color="0.8", zorder=0)
    for index, each in enumerate(series):
        is_mean = each.name.startswith("Mean")
        style = {"color": "black", "zorder": 3} if is_mean else {"color": f"C{index}", "alpha": 0.6}
        axes.plot(each.costs, each.scores, "o-", label=each.name, linewidth=2.5 if is_mean else 1, **style)
        axes.plot(1, each.direct_score, "D", markerfacecolor="none", markersize=8, **style)
        if is_mean:
            for effort, *point in zip(EFFORTS, each.costs, each.scores, strict=True):
                axes.annotate(effort, point, (0, 7), textcoords="offset points", ha="center")
    axes.plot([], [], "D", color="black", markerfacecolor="none", label="Direct inference")
    axes.set(
        title="The default mode at low, medium and high effort",
        xlabel="Latency relative to direct inference, estimated from work counts",
        ylabel="Accuracy (%)",
        xscale="log",
    )
    axes.set_xticks(ticks := [0.1, 0.2, 0.5, 1], [f"{tick:g}x" for tick in ticks])
    axes.tick_params(which="minor", labelbottom=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(output_path, dpi=110)


if __name__ == "__main__":
    benchmarks_page = (DOCS_DIRECTORY / "benchmarks.md").read_text("utf-8")
    plot_series(parse_table(benchmarks_page), DOCS_DIRECTORY / "images/accuracy.png")
