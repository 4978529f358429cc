"""Count what a server does, and show it in its log and as metrics."""

import asyncio
import time
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from loguru import logger
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from plugrl_async._base.logs import progress_pause
from plugrl_async.recording.metrics import MetricsPage

_BATCH_BUCKETS = [2**k for k in range(13)]
_USES = ("act", "learn", "hook", "joining", "held", "queue full")
_COUNTERS = {
    "rows": "Real rows that were given an action.",
    "episodes": "Finished episodes.",
    "transitions": "Transitions that were passed to the learner.",
    "refused_clients": "Clients that were closed for breaking a rule, or for their env.",
}
_GAUGES = {
    "connections": "Open connections.",
    "rows_per_second": "Over the last second.",
    "recent_return": "Mean return of the last 100 episodes.",
    "version": "The agent's version.",
    "policy_lag": "Versions between an action and its learning, as a recent mean.",
    "queued": "Transitions that wait for the learner.",
}


class Stopwatch:
    """Adds up the time inside its blocks, which one thread runs. Any thread may read it."""

    def __init__(self) -> None:
        self._state = 0.0, 0.0  # the total, and since when a block has run

    def __enter__(self) -> None:
        self._state = self._state[0], time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self._state = self.seconds, 0.0

    @property
    def seconds(self) -> float:
        total, since = self._state
        return total + (since and time.perf_counter() - since)


class ServerStats:
    def __init__(self, version: Callable[[], int | None]) -> None:
        self.connections = self.refused_clients = self.rows = self.episodes = 0
        self.transitions = self.learned = self.lag = 0  # the last two on the learner's thread
        self.logged: dict[str, float] = {}  # the latest of each value that the agent logs
        self.batches = [0] * (len(_BATCH_BUCKETS) + 1)
        self.times = {use: Stopwatch() for use in _USES}
        self._version, self._returns = version, deque[float](maxlen=100)
        self._cpu_before = time.thread_time()
        self.latest = self._look(None)

    @property
    def queued(self) -> int:
        return self.transitions - self.learned

    def batched(self, rows: int) -> None:
        self.rows += rows
        self.batches[bisect_left(_BATCH_BUCKETS, rows)] += 1

    def ended(self, returns: np.ndarray) -> None:
        self.episodes += len(returns)
        self._returns.extend(returns.tolist())

    def _look(self, before: dict[str, Any] | None) -> dict[str, Any]:
        """In the event loop. Rates and means are for the time since `before`."""
        now = {name: getattr(self, name) for name in (*_COUNTERS, "connections", "queued")}
        seconds = {name: watch.seconds for name, watch in self.times.items()}
        seconds["network"] = time.thread_time() - self._cpu_before
        now |= {"at": time.monotonic(), "seconds": seconds, "batches": list(self.batches)}
        now |= {"lag": self.lag, "learned": self.learned, "version": self._version()}
        now["logged"] = self.logged
        before = before or now
        span, calls = now["at"] - before["at"], sum(self.batches) - sum(before["batches"])
        rows, learned = now["rows"] - before["rows"], now["learned"] - before["learned"]
        return now | {
            "rows_per_second": span and rows / span,
            "batch_rows": calls and rows / calls,
            "recent_return": sum(self._returns) / len(self._returns) if self._returns else None,
            "policy_lag": (now["lag"] - before["lag"]) / learned
            if learned
            else before.get("policy_lag"),
            "shares": {k: span and (seconds[k] - before["seconds"][k]) / span for k in seconds},
        }

    async def keep_current(self, logs: bool, each_second: Callable[[], None]) -> None:
        logged = first = self.latest
        try:
            while True:
                await asyncio.sleep(1.0)
                self.latest = now = self._look(self.latest)
                each_second()
                due = now["at"] - logged["at"] >= progress_pause(now["at"] - first["at"])
                if due and logs and (now["connections"] or now["rows"] > logged["rows"]):
                    logger.info(_line(self._look(logged)))
                logged = now if due else logged
        finally:
            self.latest = self._look(first)
            if logs and self.rows:
                logger.info(f"In all: {self.rows:,} rows | {_line(self.latest)}")

    def summary(self) -> dict[str, Any]:
        keys = *_COUNTERS, *_GAUGES, "batch_rows", "seconds", "logged"
        return {key: self.latest[key] for key in keys}


def _line(now: dict[str, Any]) -> str:
    recent, lag = now["recent_return"], now["policy_lag"]
    line = (
        f"{now['connections']} connections | {now['rows_per_second']:,.0f} rows/s | batches of "
        f"{now['batch_rows']:,.1f} | {now['episodes']:,} episodes | "
        f"return {'-' if recent is None else f'{recent:,.1f}'}"
    )
    if lag is not None:
        line += f" | version {now['version']}, lag {lag:.1f} | {now['queued']:,} queued"
    shares = [f"{name} {share:.0%}" for name, share in now["shares"].items() if share >= 0.005]
    return f"{line} | time: {', '.join(shares) or 'idle'}"


class ServerMetrics(MetricsPage):
    def __init__(self, host: str, port: int, stats: ServerStats) -> None:
        self._stats = stats
        super().__init__(host, port)

    def collect(self) -> Iterator[Any]:
        return server_metrics([], {(): self._stats.latest})


def server_metrics(labels: list[str], servers: Mapping[Any, Mapping[str, Any]]) -> Iterator[Any]:
    """`servers` has each one's `ServerStats.latest`, under its values for the labels."""
    for kind, table in ((CounterMetricFamily, _COUNTERS), (GaugeMetricFamily, _GAUGES)):
        for key, text in table.items():
            metric = kind(f"plugrl_server_{key}", text, labels=labels)
            for values, now in servers.items():
                if now[key] is not None:
                    metric.add_metric(values, now[key])
            if metric.samples:
                yield metric
    seconds = CounterMetricFamily("plugrl_server_seconds", "Time, by use.", labels=[*labels, "use"])
    rows = HistogramMetricFamily("plugrl_server_batch_rows", "Real rows in a batch.", labels=labels)
    logged = GaugeMetricFamily("plugrl_agent_value", "The agent's own.", labels=[*labels, "name"])
    for values, now in servers.items():
        for name, number in now["logged"].items():
            logged.add_metric([*values, name], np.nan if number is None else number)
        for use, total in now["seconds"].items():
            seconds.add_metric([*values, use], total)
        buckets = zip([*map(str, _BATCH_BUCKETS), "+Inf"], np.cumsum(now["batches"]).tolist())
        rows.add_metric(values, list(buckets), now["rows"])
    if servers:
        yield from (seconds, rows)
    if logged.samples:
        yield logged
