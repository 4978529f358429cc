"""Publish a run's numbers to Prometheus and TensorBoard."""

import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from prometheus_client import CollectorRegistry, start_wsgi_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from plugrl_async._base.network import host_to_bind
from plugrl_async.errors import ConfigError
from plugrl_async.recording.files import as_text
from plugrl_async.recording.step_times import BUCKETS

View = Callable[[], tuple[Mapping[str, Any], Sequence[Mapping[str, Any]]]]
"""Returns the merged summary, and each process's snapshot."""

MOST_CONNECTIONS, _IDLE_SECONDS = 16, 10.0
_COUNTERS = {
    "env_steps": "Real env steps.",
    "episodes": "Finished episodes.",
    "restarts": "Envs or workers that were restarted.",
    "reconnects": "Lost connections to the server.",
    "possibly_lost_steps": "Steps whose feedback was not confirmed.",
    "saved_episodes": "Episodes that are safe in the dataset.",
}
_GAUGES = {
    "current_steps_per_second": "Env steps per second over the last few seconds.",
    "recent_return": "Mean return over the metric window.",
    "success_rate": "Share of finished episodes that succeeded.",
    "skipped_share": "Share of rows that were skipped.",
    "memory_bytes": "Memory of all the run's processes (PSS on Linux).",
}


class MetricsPage(ABC):
    def __init__(self, host: str, port: int) -> None:
        registry, host = CollectorRegistry(), host_to_bind(host)
        registry.register(self)  # type: ignore[arg-type]
        try:
            self._server = start_wsgi_server(port, host, registry)[0]
        except (OSError, OverflowError) as error:
            raise ConfigError(f"Cannot serve metrics on {host}:{port}: {error}.") from None
        self.url = f"http://{host}:{self._server.server_port}/metrics"
        self._clients: list[socket.socket] = []  # the oldest first
        self._server.verify_request = self._admit  # type: ignore[method-assign, assignment]
        self._server.handle_error = lambda *_: None  # type: ignore[method-assign, assignment]
        self._server.socket.listen(128)

    def _admit(self, client: socket.socket, _: object) -> bool:
        """Idle clients must not use up the run's descriptors, nor keep a new client out."""
        self._clients = [*(x for x in self._clients if x.fileno() >= 0), client]
        if len(self._clients) > MOST_CONNECTIONS:
            with suppress(OSError):
                self._clients.pop(0).shutdown(socket.SHUT_RDWR)
        client.settimeout(_IDLE_SECONDS)
        return True

    @abstractmethod
    def collect(self) -> Iterator[Any]: ...

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()


class Prometheus(MetricsPage):
    def __init__(
        self, host: str, port: int, run_name: str, view: View, more: Callable[[str], Iterator[Any]]
    ) -> None:
        """`more` gives further metrics, for the value of the label `run`."""
        self._run_name, self._view, self._more = as_text(run_name), view, more
        super().__init__(host, port)

    def collect(self) -> Iterator[Any]:
        summary, snapshots = self._view()
        run = [self._run_name]
        for kind, table in ((CounterMetricFamily, _COUNTERS), (GaugeMetricFamily, _GAUGES)):
            for key, text in table.items():
                if summary.get(key) is not None:
                    metric = kind(f"plugrl_{key}", text, labels=["run"])
                    metric.add_metric(run, summary[key])
                    yield metric
        steps = CounterMetricFamily(
            "plugrl_steps_by_env", "Steps of one env.", labels=["run", "env"]
        )
        for env, count in enumerate(summary["steps_by_env"]):
            steps.add_metric([*run, str(env)], count)
        yield steps
        for name, key, text, total in (
            ("step", "step_times", "Time per env step.", summary["env_seconds"]),
            (
                "round_trip",
                "round_trips",
                "Infer to action.",
                sum(s["round_trip_sum"] for s in snapshots),
            ),
        ):
            counts = np.sum([np.zeros(len(BUCKETS) + 1), *(s[key] for s in snapshots)], axis=0)
            histogram = HistogramMetricFamily(f"plugrl_{name}_seconds", text, labels=["run"])
            histogram.add_metric(
                run, list(zip([*map(str, BUCKETS), "+Inf"], counts.cumsum())), total
            )
            yield histogram
        yield from self._more(self._run_name)


class TensorBoard:
    def __init__(self, folder: Path) -> None:
        from tensorboardX import SummaryWriter

        self._writer = SummaryWriter(str(folder))

    def add(self, summary: Mapping[str, Any], snapshots: Sequence[Mapping[str, Any]]) -> None:
        step = summary["env_steps"]
        self.add_values("plugrl", {key: summary.get(key) for key in (*_COUNTERS, *_GAUGES)}, step)
        if summary["steps_by_env"]:
            self._writer.add_histogram(
                "plugrl/steps_by_env", np.array(summary["steps_by_env"]), step
            )
        bounds = np.array([*BUCKETS, 10 * BUCKETS[-1]])
        for key in ("step_times", "round_trips"):
            counts = np.sum([np.zeros(len(bounds)), *(s[key] for s in snapshots)], axis=0)
            moments = counts.sum(), counts @ bounds, counts @ bounds**2
            self._writer.add_histogram_raw(
                f"plugrl/{key}", 0, bounds[-1], *moments, bounds.tolist(), counts.tolist(), step
            )

    def add_values(self, group: str, values: Mapping[str, float | None], step: int) -> None:
        for name, value in values.items():
            if value is not None:
                self._writer.add_scalar(f"{group}/{name}", value, step)

    def close(self) -> None:
        self._writer.close()
