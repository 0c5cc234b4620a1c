"""Runs a benchmark to a results file, or takes up where an earlier run stopped."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from itertools import islice
from pathlib import Path

from vabs_fast import __version__
from vabs_fast.errors import InputError, require_extra
from vabs_fast.evaluate.cluster import start_cluster
from vabs_fast.evaluate.item import FINGERPRINT_VERSION, Item, WorkerJob
from vabs_fast.evaluate.marking import build_result_line
from vabs_fast.evaluate.metrics import check_metric
from vabs_fast.evaluate.results import Line, ResultsFile, get_fingerprint_version, open_results
from vabs_fast.evaluate.worker import Method, Outcome, Pool, Worker, build_failure
from vabs_fast.media import is_video
from vabs_fast.utils.cancellation import ProgressCallback, ignore_progress


def evaluate(
    items: Callable[[], Iterator[Item]],
    method: Method,
    out: Path,
    *,
    about: Line | None = None,
    given_targets: bool = False,
    limit: int | None = None,
    retry_failed: bool = False,
    is_journal: bool = False,
    workers: int | None = None,
    ray_address: str | None = None,
    progress: ProgressCallback = ignore_progress,
) -> list[Line]:
    """Returns every line of the results file, old and new. `about` says which items these are.

    With `is_journal`, each item's id is a digest of its input. The file may then hold items that are no
    longer requested, and answers from other releases.
    """
    settings = {**(about or {}), **_build_settings(method, given_targets)}
    defaults = _build_settings(Method(), False)
    with open_results(out, retry_failed) as results:
        if is_journal and results.lines:
            del settings["vabs_fast"]
        elif any(get_fingerprint_version(line) != FINGERPRINT_VERSION for line in results.lines):
            raise InputError(
                f"cannot resume {out}: another release wrote it, and its item fingerprints cannot be "
                "compared with this release's: use another --out. `vabs report` still reads the file"
            )
        results.require_same(settings, defaults)
        waiting = _list_pending(items(), results, limit, is_journal)
        starting: AbstractContextManager[Pool]
        if workers or ray_address:
            starting = start_cluster(method, workers, ray_address)
        else:
            starting = nullcontext(Worker(method, progress))
        with starting as pool:
            if workers or ray_address:  # They load and calibrate in their own processes, with no progress.
                progress("Preparing the workers", 0, 1)
            identity = pool.describe()._asdict()
            if is_journal and results.lines:
                _drop_release_defaults(identity, results.lines[0]["settings"], method)
            settings = results.require_same(settings | identity, defaults)
            results.begin()
            total = len(results.lines) + len(waiting)

            def record(item: Item, outcome: Outcome) -> None:
                line = build_result_line(item, outcome, method.mode)
                try:  # The id, the answer and the fingerprint come from separate reads of the files.
                    item.check_files_unchanged()
                except InputError as error:
                    line = build_result_line(item, build_failure(error), method.mode)
                results.add({**line, "settings": settings})
                if len(results.lines) < total:
                    progress("Evaluating", len(results.lines), total)

            def jobs() -> Iterator[tuple[Item, WorkerJob]]:
                for item in islice((item for item in items() if item.id in waiting), len(waiting)):
                    try:
                        yield item.pin_files(), item.build_job(given_targets)
                    except InputError as error:
                        record(item, build_failure(error))

            if waiting:
                progress("Evaluating", len(results.lines), total)
            for item, outcome in pool.run(jobs()):
                record(item, outcome)
        return results.lines


def _drop_release_defaults(identity: Line, stored: Line, method: Method) -> None:
    """A journal must resume after an upgrade, which may change the fitted values and the default dtype."""
    del identity["policy"]
    names = {str(each.get("model")).rpartition(" on ")[0] or each.get("model") for each in (identity, stored)}
    if method.dtype is None and len(names) == 1:
        del identity["model"]


def _build_settings(method: Method, given_targets: bool) -> Line:
    config = {**asdict(method.config), "delta": str(float(method.config.delta))}  # JSON has no infinity
    config["sampling_seed"] = config.pop("seed")  # "seed" is the benchmark's
    settings = {"mode": method.mode, **config, "given_targets": given_targets}
    settings |= {"effort": method.effort, "latency_budget": method.latency_budget}
    if method.schema is not None:
        settings["schema"] = method.schema
    return json.loads(json.dumps({**settings, "vabs_fast": __version__}))


def _list_pending(
    items: Iterator[Item], results: ResultsFile, limit: int | None, is_journal: bool
) -> set[str]:
    """Reads the whole benchmark once, so that a fault in it shows before any model loads."""
    done = {line["id"]: line for line in results.lines}
    ids: dict[str, None] = {}
    missing: list[Path] = []  # one file for each item that lacks any
    for item in items:
        if item.id in ids:
            raise InputError(f"two items have the id {item.id!r}")
        ids[item.id] = None
        check_metric(item.metric)
        missing += [file for file in item.files if not os.path.isfile(file)][:1]
        if any(map(is_video, item.files)):
            require_extra("av", "video", "reading a video")
        if not is_journal and item.id in done and done[item.id]["fingerprint"] != item.compute_fingerprint():
            advice = "give --retry-failed" if done[item.id]["error"] else "use another --out"
            raise InputError(f"item {item.id!r} has changed since {results.path} was written: {advice}")
    if not ids:
        raise InputError("the benchmark has no items")
    if len(missing) == len(ids):
        raise InputError(
            f"no item's image exists, starting with {missing[0]}: paths are relative to the questions' file"
        )
    if not is_journal and (strangers := sorted(done.keys() - ids.keys())):
        raise InputError(
            f"{results.path} holds item {strangers[0]!r}, which this benchmark lacks: use another --out"
        )
    return set(islice(ids, limit)) - done.keys()
