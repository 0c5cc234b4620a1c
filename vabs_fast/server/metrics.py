"""The Prometheus metrics of `/metrics`."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from vabs_fast.utils.profiling import Stats


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "vabs_requests", "Queued requests, by outcome.", ["status"], registry=registry
        )
        self.admitted = Gauge("vabs_admitted", "Requests waiting or running.", registry=registry)
        self.running = Gauge("vabs_running", "Requests running.", registry=registry)
        self._work = Counter("vabs_work", "Work for finished searches.", ["kind"], registry=registry)
        buckets = [0.05 * 2**n for n in range(13)]
        self._seconds = Histogram(
            "vabs_search_seconds", "The time of each finished search.", buckets=buckets, registry=registry
        )

    def record_stats(self, stats: Stats) -> None:
        self._seconds.observe(stats.seconds)
        for kind in ("views", "tiles", "scores", "tokens"):
            self._work.labels(kind).inc(getattr(stats, kind))
