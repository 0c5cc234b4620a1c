"""Workers on several GPUs or machines, through Ray. Each has its own model; only this process writes."""

import math
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from vabs_fast.errors import InputError, ModelError, VabsError, require_extra
from vabs_fast.evaluate.item import WorkerJob
from vabs_fast.evaluate.worker import Method, MethodIdentity, Outcome, Worker, build_failure

_RETRIES = 2  # An item whose worker dies is tried this many times more before it counts as failed.

# A cluster of our own stays on the loopback interface and reports to nobody. Even so Ray would probe
# cloud metadata services over HTTP; under a proxy that is no address, it opens no connection.
_PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "http_proxy": "none://",
    "no_proxy": "localhost,127.0.0.1",
}


class _Remote:
    """Loads on first use, so that a failure to load comes back as itself and a restart loads again."""

    def __init__(self, method: Method, environment: dict[str, str]) -> None:
        os.environ.update(environment)
        self._method = method
        self._worker: Worker | None = None

    def _get_worker(self) -> Worker:
        self._worker = self._worker or Worker(self._method)
        return self._worker

    def describe(self) -> MethodIdentity:
        return self._get_worker().describe()

    def solve(self, job: WorkerJob) -> Outcome:
        try:
            return self._get_worker().solve(job)
        except ModelError:  # only a new process gets a broken device back; Ray retries the job in one
            os._exit(1)


class Cluster:
    def __init__(self, ray: Any, method: Method, workers: int | None, environment: dict[str, str]) -> None:
        self._ray = ray
        resources = ray.cluster_resources()
        machines = [
            node["Resources"]["CPU"] for node in ray.nodes() if node["Alive"] and "CPU" in node["Resources"]
        ]
        gpus = 0 if method.device == "cpu" or method.base_url else int(resources.get("GPU", 0))
        workers = workers or gpus or len(machines)
        if gpus and workers > gpus:
            raise InputError(f"{workers} workers need a GPU each, and the cluster has {gpus}")
        if not machines:
            raise InputError("the Ray cluster has no machine with CPUs")
        # Each machine can hold its share of the workers. Ray sets their threads from this too.
        cpus = min(machines) / math.ceil(workers / len(machines))
        share = {"num_gpus": 1, "num_cpus": 0} if gpus else {"num_cpus": int(cpus) or int(cpus * 1000) / 1000}
        actor = ray.remote(max_restarts=-1, max_task_retries=_RETRIES, **share)(_Remote)
        self._actors = [actor.remote(method, environment) for _ in range(workers)]

    def describe(self) -> MethodIdentity:
        try:
            kinds = set(self._ray.get([actor.describe.remote() for actor in self._actors]))
        except self._ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None)
            if isinstance(cause, VabsError):
                raise cause from None
            raise VabsError(f"a worker could not start: {str(error).strip().splitlines()[-1]}") from error
        if len(kinds) > 1:
            listed = "; ".join(sorted(kind.policy or kind.model for kind in kinds))
            raise InputError(f"the workers differ ({listed}): give --model, --device and --dtype")
        return kinds.pop()

    def run[T](self, jobs: Iterable[tuple[T, WorkerJob]]) -> Iterator[tuple[T, Outcome]]:
        """Gives each worker one job at a time, so that memory stays flat however many there are."""
        idle, waiting = list(self._actors), iter(jobs)
        busy: dict[Any, tuple[Any, T]] = {}
        while True:
            while idle and (entry := next(waiting, None)):
                actor = idle.pop()
                busy[actor.solve.remote(entry[1])] = actor, entry[0]
            if not busy:
                return
            (ready,), _ = self._ray.wait(list(busy))
            actor, tag = busy.pop(ready)
            idle.append(actor)
            try:
                outcome = self._ray.get(ready)
            except self._ray.exceptions.RayError as error:
                outcome = build_failure(error)
            yield tag, outcome


def _require_ray() -> None:
    # The `ray` extra installs nothing on these versions, so the usual message would not help.
    if sys.version_info >= (3, 15) and find_spec("ray") is None:
        raise InputError(
            "running several workers needs ray, which has no build for Python 3.15 or later: "
            "install vabs_fast's [ray] extra on Python 3.14, or omit --workers and --ray-address"
        )
    require_extra("ray", "ray", "running several workers")


@contextmanager
def start_cluster(method: Method, workers: int | None, address: str | None) -> Iterator[Cluster]:
    _require_ray()
    private = {} if address else _PRIVATE
    before = {name: os.environ.get(name) for name in private}
    os.environ.update(private)
    try:
        import ray

        own: dict[str, Any] = {} if address else {"include_dashboard": False}
        ray.init(address or "local", log_to_driver=False, logging_level="error", **own)
    except (ConnectionError, ValueError) as error:
        raise InputError(f"cannot reach a Ray cluster at {address or 'this machine'}: {error}") from None
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
    proxies = {
        name: os.environ.get(name, os.environ.get(name.upper(), "")) for name in private if name.islower()
    }
    try:
        yield Cluster(ray, method, workers, proxies)
    finally:
        ray.shutdown()
