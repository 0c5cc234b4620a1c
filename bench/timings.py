"""Times every feature and interface, and rewrites the tables under "Timings" in docs/benchmarks.md.

Results are saved after each case. The exit status is 1 if a case fails or is not run, or if it is slower than
its baseline without a stated cause.
"""

import argparse
import io
import json
import math
import re
import sys
import time
import traceback
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from itertools import groupby
from operator import attrgetter
from pathlib import Path

import torch
from PIL import Image

from bench.ratios import format_duration
from bench.timing_cases import FEATURES
from bench.timing_inputs import DIRECTORY
from bench.timing_interfaces import INTERFACES, WORKLOADS, time_interface
from bench.timing_session import Session
from vabs_fast.utils.cancellation import register_interrupt_check
from vabs_fast.utils.filesystem import write_atomically

PAGE = Path("docs/benchmarks.md")
_GENERATED_BLOCK = re.compile(
    r"(?<=<!-- make timings: start -->\n).*(?=<!-- make timings: end -->)", re.DOTALL
)
_CASE_TIMEOUT_SECONDS = 90
_NOT_MEASURED = "not measured"


def list_cases():
    """Return each case's function of the session, by the case's name."""
    cases = {
        f"{workload_name}: {name}": partial(time_interface, interface, workload)
        for workload_name, workload in WORKLOADS.items()
        for name, interface in INTERFACES.items()
        if workload.kind in interface.kinds
    }
    return cases | {
        f"{feature.name}: {name}": lambda session, feature=feature, name=name: feature.measure(session, name)
        for feature in FEATURES
        for name in feature.input_names
    }


def run_case(measure, session, timeout_seconds):
    """Return the case's result, or None after printing its error."""
    end_time, output = time.monotonic() + timeout_seconds, io.StringIO()

    def check_timeout():
        if time.monotonic() > end_time:
            raise TimeoutError(f"the case took more than {timeout_seconds:.0f} s")

    try:
        with register_interrupt_check(check_timeout), redirect_stdout(output), redirect_stderr(output):
            return measure(session)
    except Exception:
        print(output.getvalue()[-1000:], traceback.format_exc(limit=-4), sep="\n")
        return None


def format_result(result):
    if result is None:
        return _NOT_MEASURED
    if isinstance(result, float):
        return format_duration(result)
    seconds, baseline_seconds = result
    ratio = baseline_seconds / seconds
    return format_duration(seconds) + ("" if math.isnan(ratio) else f" ({ratio:.{1 + (ratio < 1.5)}f}x)")


def format_milliseconds(seconds):
    return _NOT_MEASURED if seconds is None else f"{seconds * 1e3:,.0f}"


def format_table(header, rows):
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (header, ["---"] * len(header), *rows))


def is_slower(feature, results):
    timings = filter(None, (results.get(f"{feature.name}: {name}") for name in feature.input_names))
    return any(seconds > baseline_seconds for seconds, baseline_seconds in timings)


def format_causes(results):
    slower_features = (feature for feature in FEATURES if is_slower(feature, results))
    return "".join(
        f"- {', '.join(feature.name for feature in features)}: {cause or 'unknown'}\n"
        for cause, features in groupby(slower_features, attrgetter("cause"))
    )


def format_report(results, case_names):
    feature_rows = [
        [
            feature.name,
            feature.baseline,
            *(
                f"{name}: {format_result(results.get(f'{feature.name}: {name}'))}"
                for name in feature.input_names
            ),
        ]
        for feature in FEATURES
    ]
    interface_rows = [
        [
            workload,
            *(
                format_milliseconds(results.get(name))
                if (name := f"{workload}: {interface}") in case_names
                else ""
                for interface in INTERFACES
            ),
        ]
        for workload in WORKLOADS
    ]
    cpu_name = torch.cpu.get_capabilities()["cpu_name"]
    return (
        f"\nMeasured on {cpu_name}, with {torch.get_num_threads()} threads and torch {torch.__version__}.\n\n"
        + format_table(["Feature", "Baseline", "Small input", "Large input"], feature_rows)
        + f"\nCauses of the ratios below 1:\n\n{format_causes(results)}\n"
        + format_table(["Milliseconds", *INTERFACES], interface_rows)
        + "\n"
    )


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", help="run only the cases whose names contain one of these")
    parser.add_argument("--resume", action="store_true", help="run only the cases that have no saved result")
    parser.add_argument("--minutes", type=float, default=math.inf, help="stop after this time")
    parser.add_argument(
        "--dry-run", action="store_true", help="use the tiny model, and do not change the page"
    )
    return parser.parse_args()


def main():
    options, cases = parse_arguments(), list_cases()
    session, end_time = Session(options.dry_run), time.monotonic() + 60 * options.minutes
    Image.MAX_IMAGE_PIXELS = None
    results_path = DIRECTORY / ("dry-run.json" if options.dry_run else "results.json")
    is_partial = (options.patterns or options.resume) and results_path.exists()
    results = json.loads(results_path.read_bytes()) if is_partial else {}
    failed_names = []
    for name, measure in cases.items():
        is_selected = not options.patterns or any(pattern in name for pattern in options.patterns)
        if not is_selected or (options.resume and results.get(name)):
            continue
        remaining_seconds = min(_CASE_TIMEOUT_SECONDS, end_time - time.monotonic())
        results[name] = run_case(measure, session, remaining_seconds) if remaining_seconds > 0 else None
        failed_names += [name] if results[name] is None else []
        print(f"{name}: {format_result(results[name])}", flush=True)
        write_atomically(results_path, lambda path: path.write_text(json.dumps(results)))
        if not options.dry_run:
            PAGE.write_text(_GENERATED_BLOCK.sub(lambda _: format_report(results, cases), PAGE.read_text()))
    print(format_report(results, cases))
    unexplained_names = [each.name for each in FEATURES if is_slower(each, results) and not each.cause]
    for problem, names in (
        ("Not measured", failed_names),
        ("Slower with no stated cause", unexplained_names),
    ):
        if names:
            print(f"{problem}: {'; '.join(names)}")
    return int(bool(failed_names or (unexplained_names and not options.dry_run)))


if __name__ == "__main__":
    sys.exit(main())
