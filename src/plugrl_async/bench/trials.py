"""The measurements. Each counts real env steps only."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, VectorEnv

from plugrl_async.client.collect import collect
from plugrl_async.vector.delivery import Delivery
from plugrl_async.vector.env import SkippingVectorEnv
from plugrl_async.vector.source import Tap

_STRAGGLES = 5  # times the median step


def steps_per_second(envs: VectorEnv, seconds: float) -> float:
    """For envs in same-step autoreset, where every valid row is a step."""
    actions = [envs.action_space.sample() for _ in range(8)]
    envs.step(actions[0])
    began, calls, steps = time.perf_counter(), 0, 0
    while (elapsed := time.perf_counter() - began) < seconds:
        infos = envs.step(actions[calls % len(actions)])[4]
        calls += 1
        steps += int(infos["valid"].sum()) if "_restarted" in infos else envs.num_envs
    return float(steps / elapsed)


def gymnasium_rate(env_fns: Sequence[Callable[[], Any]], seconds: float) -> float:
    envs = AsyncVectorEnv(env_fns, autoreset_mode="SameStep")
    try:
        envs.reset(seed=0)
        return steps_per_second(envs, seconds)
    finally:
        envs.close(terminate=True)


def pipeline_rate(envs: SkippingVectorEnv, url: str, depth: int, seconds: float) -> float:
    return collect(envs, url, pipeline=depth, duration=seconds)["steps_per_second"]


class Timings(Tap):
    """Each step's and reset's time inside its worker."""

    def __init__(self, envs: SkippingVectorEnv) -> None:
        self._size = envs.num_envs
        self._steps: list[tuple[np.ndarray, np.ndarray]] = []
        self._resets: list[np.ndarray] = []
        envs.source.taps.append(self)

    def delivered(self, delivery: Delivery) -> None:
        seconds, resets = (
            delivery.rows.seconds * delivery.mask,
            delivery.begun(),
        )  # with any last step before them
        plain = np.flatnonzero(delivery.mask & ~resets)
        self._steps.append((plain, seconds[plain]))
        self._resets.append(seconds[resets])

    def results(self) -> dict[str, Any]:
        ids, steps = map(np.concatenate, zip(*self._steps, strict=True))
        counts = np.maximum(1, np.bincount(ids, minlength=self._size))
        means = np.bincount(ids, steps, self._size) / counts
        slow = steps > _STRAGGLES * np.median(steps) if len(steps) else np.zeros(0, bool)
        shares = np.bincount(ids, slow, self._size) / counts
        histogram = np.histogram(np.log10(np.maximum(steps, 1e-7) * 1e3), 40)
        return {
            "step_ms": _quantiles(steps),
            "reset_ms": _quantiles(np.concatenate(self._resets)),
            "step_histogram": {
                "counts": histogram[0].tolist(),
                "edges_ms": (10 ** histogram[1]).tolist(),
            },
            "slowest_envs": [
                {"env": i, "mean_ms": 1e3 * means[i], "straggling_share": shares[i]}
                for i in np.argsort(-means)[:5].tolist()
            ],
        }


def _quantiles(seconds: np.ndarray) -> dict[str, float]:
    levels = {"median": 50, "p90": 90, "p99": 99, "max": 100}
    return {k: 1e3 * float(np.percentile(seconds, q)) for k, q in levels.items() if len(seconds)}
