"""The measurements. Each counts real env steps only."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, VectorEnv

from plugrl_async.client.collect import collect
from plugrl_async.vector.delivery import Delivery
from plugrl_async.vector.env import SkippingVectorEnv
from plugrl_async.vector.shared.rows import count
from plugrl_async.vector.source import Tap

_STRAGGLES = 5  # times the median step
_NEGLIGIBLE = 0.05  # of a round's time
_STALLS = 10  # that a round should expect


@dataclass(frozen=True)
class Slowness:
    """What an env does too seldom for a short round to be fair to it."""

    reset_seconds: float  # infinite while no episode has ended
    steps_for_stalls: float


@dataclass(frozen=True)
class Round:
    steps: int
    seconds: float
    cut_short: bool = False  # by the time limit, before it had seen enough resets and stalls

    @property
    def rate(self) -> float:
        return self.steps / self.seconds


def run_round(
    envs: VectorEnv, seconds: float, max_seconds: float, slowness: Callable[[], Slowness]
) -> Round:
    """For envs in same-step autoreset, where every valid row is a step.

    After `seconds` it goes on until it has held enough stalls, and until each env has had the same
    whole number of resets on average, unless those that are missing would be negligible.
    """
    actions, size = [envs.action_space.sample() for _ in range(8)], envs.num_envs
    began, calls, steps, ends, look_at = time.perf_counter(), 0, 0, 0, seconds
    while True:
        _, _, terminated, truncated, infos = envs.step(actions[calls % len(actions)])
        calls, before, ends = calls + 1, ends, ends + count(terminated | truncated)
        steps += count(infos["valid"]) if "_restarted" in infos else size
        if (elapsed := time.perf_counter() - began) < seconds:
            continue
        if elapsed >= look_at or before == 0 < ends:
            known, look_at = slowness(), 2 * elapsed
            began = time.perf_counter() - elapsed  # the look is no part of the round
        missing = size - ends % size
        whole = (
            ends // size > before // size or missing * known.reset_seconds <= _NEGLIGIBLE * elapsed
        )
        if (enough := whole and steps >= known.steps_for_stalls) or elapsed >= max_seconds:
            return Round(steps, elapsed, not enough)


def gymnasium_round(
    env_fns: Sequence[Callable[[], Any]], measure: Callable[[VectorEnv], Round]
) -> Round:
    envs = AsyncVectorEnv(env_fns, autoreset_mode="SameStep")
    try:
        envs.reset(seed=0)
        return measure(envs)
    finally:
        envs.close(terminate=True)


def pipeline_round(
    envs: SkippingVectorEnv, url: str, depth: int, seconds: float, steps: int | None
) -> Round:
    """It lasts for `seconds`, or if that comes first, for `steps`."""
    summary = collect(envs, url, pipeline=depth, duration=seconds, num_steps=steps)
    made = summary["env_steps"]
    return Round(made, made / summary["steps_per_second"], made < (steps or 0))


class Timings(Tap):
    """Each step's and reset's time inside its worker."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._steps: list[tuple[np.ndarray, np.ndarray]] = []
        self._resets: list[np.ndarray] = []
        self._began = time.perf_counter()
        self._episodes = 0

    def delivered(self, delivery: Delivery) -> None:
        seconds, resets = delivery.rows.seconds, delivery.begun()  # with any last step before them
        plain = np.flatnonzero(delivery.mask & ~resets)
        self._steps.append((plain, seconds[plain]))
        self._resets.append(seconds[resets])
        self._episodes += count(delivery.ended)
        if delivery.reset_only.any():
            self._began = time.perf_counter()

    def slowness(self, probing: bool = False) -> Slowness:
        """While `probing`, the first resets are not trusted to tell what later ones take."""
        resets, steps = np.concatenate(self._resets), np.concatenate([s for _, s in self._steps])
        usual = np.median(steps) if len(steps) else 0.0
        reset = max(0.0, resets[-self._episodes :].mean() - usual)
        stalls, needed = steps[steps > max(0.001, _STRAGGLES * usual)], 0.0
        if stalls.sum() > _NEGLIGIBLE * (time.perf_counter() - self._began):
            # Weighted by length, so that many short stalls do not stand in for a few long ones.
            needed = _STALLS * len(steps) * (stalls**2).sum() / stalls.sum() ** 2
        return Slowness(math.inf if probing and not self._episodes else reset, needed)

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
