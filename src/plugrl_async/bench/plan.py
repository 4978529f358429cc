"""Which trials run, and which settings they recommend."""

import statistics
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from loguru import logger

from plugrl_async._base.system import usable_cores
from plugrl_async.bench import trials
from plugrl_async.bench.trials import Round
from plugrl_async.checking.trials import check_pair
from plugrl_async.runner import factories
from plugrl_async.runner.options import EnvOptions
from plugrl_async.server.embedded import EmbeddedServer
from plugrl_async.server.options import ServerOptions
from plugrl_async.vector.engine import AsyncVectorEnvWithSkipping
from plugrl_async.vector.shared.rows import skip_count

# Each in the order of preference: the first that comes close enough to the best is recommended.
_SKIPS = (0.0, "auto", 0.05, 0.1, 0.25, 0.5, 1.0)
_DEPTHS = (1, 2, 3)
_GOOD_ENOUGH = 0.95
_ROUNDS = 3
_CHECK_STEPS = 50
_MAX_PROCESSES = 32  # Gymnasium starts one per env


def spelled(value: Any) -> str:
    return value if isinstance(value, str) else f"{value:g}"


class Search:
    def __init__(
        self, options: EnvOptions, seconds: float, max_seconds: float, inference_ms: float
    ) -> None:
        self._count, self._inference_ms = options.num_envs, inference_ms
        self._seconds, self._max_seconds = seconds, max(seconds, max_seconds)
        self._env_fns = [factories.factory(options, spot) for spot in factories.spots(options)]
        fixed = {"autoreset_mode": "SameStep", "on_error": "raise"}
        self._arguments: dict[str, Any] = factories.engine_arguments(options) | fixed
        self._check_arguments = factories.check_arguments(options)
        self._results: dict[str, Any] = {"num_envs": self._count, "cores": usable_cores()}
        self._results |= {"inference_ms": inference_ms, "spread": {}, "cut_short": []}

    def run(self) -> dict[str, Any]:
        with ExitStack() as self._stack:
            plain = self._choose_workers()
            envs, rounds = self._choose_skip(plain)
            depth = self._choose_depth(envs, rounds)
        peers = self._env_fns[:_MAX_PROCESSES]
        logger.info(f"Building {len(peers)} envs in Gymnasium's AsyncVectorEnv")
        found = trials.gymnasium_round(peers, partial(self._round, seconds=self._seconds))
        if found.cut_short:
            self._results["cut_short"].append("Gymnasium Async")
        flags = f"--num-workers {envs.num_workers} --skip {spelled(envs.skip)} --pipeline {depth}"
        return self._results | {
            "gymnasium_async": {"num_envs": len(peers), "steps_per_second": found.rate},
            "recommended": f"--num-envs {self._count} {flags}",
        }

    def _engine(self, workers: int, skip: float) -> AsyncVectorEnvWithSkipping:
        logger.info(f"Building {self._count} envs in {workers} workers")
        arguments: Any = self._arguments | {"num_workers": workers, "skip": skip}
        return self._stack.enter_context(AsyncVectorEnvWithSkipping(self._env_fns, **arguments))

    def _round(self, envs: Any, seconds: float) -> Round:
        return trials.run_round(envs, seconds, self._max_seconds, lambda: self._slowness)

    def _safe_worker_counts(self) -> list[int]:
        """Sharing is tried only if the engine would share by itself, and `check` does not object.

        The user's --num-workers overrules the first, as it does in a run, but not the second.
        """
        cores, fixed = self._results["cores"], self._arguments.get("num_workers")
        wanted = [fixed] if fixed else [cores // 2 or 1, cores, 2 * cores]
        counts = sorted({min(self._count, n) for n in wanted})
        if counts == [self._count]:
            return counts
        logger.info("Checking whether the envs can share a worker")
        pair = self._env_fns[:2]
        if not fixed:
            with AsyncVectorEnvWithSkipping(pair, _cores=1, **self._check_arguments) as envs:
                if envs.num_workers > 1:
                    return [self._count]
        report = check_pair(pair, _CHECK_STEPS, 0, self._check_arguments)
        if report.shares_worker is False:
            logger.info(f"Each env gets a worker. {report.findings['shares_worker']}")
            return [self._count]
        return counts

    def _choose_workers(self) -> AsyncVectorEnvWithSkipping:
        """Also times the env. Returns an engine that does not skip, as `--skip 0` makes it."""
        cores, counts = self._results["cores"], self._safe_worker_counts()
        rounds: dict[int, list[Round]] = {}
        for workers in counts:
            envs, timings = self._engine(workers, 0.0), trials.Timings(self._count)
            envs.source.taps.append(timings)
            envs.reset(seed=0)
            slowness = partial(timings.slowness, probing=not rounds)
            rounds[workers] = [trials.run_round(envs, self._seconds, self._max_seconds, slowness)]
            envs.source.taps.remove(timings)
            logger.info(f"workers {workers}: {rounds[workers][0].rate:,.0f} steps/s")
            # Engines with more workers than cores would slow each other down if they ran by turns.
            if workers <= cores or len(rounds) == 1:
                self._results |= timings.results()
                self._slowness = timings.slowness()
            # Where waits set the pace at skip 0, all counts tie. Skipping will then need the cores.
            chosen = self._record("workers", rounds, preferred=min(self._count, cores))
            if workers != counts[-1] or chosen != workers:
                envs.close()
        if envs.closed:
            (envs := self._engine(chosen, 0.0)).reset(seed=0)
        return envs

    def _choose_skip(
        self, plain: AsyncVectorEnvWithSkipping
    ) -> tuple[AsyncVectorEnvWithSkipping, list[Round]]:
        """Returns the engine for the chosen skip, and its rounds."""
        (skipping := self._engine(plain.num_workers, 0.5)).reset(seed=0)

        def engine_at(skip: Any) -> AsyncVectorEnvWithSkipping:
            envs = skipping if skip else plain
            envs.skip = skip
            return envs

        def measure(skip: Any) -> Round:
            return self._round(engine_at(skip), self._seconds / _ROUNDS)

        skips = [skip for skip in _SKIPS if not skip or skip_count(skip, self._count)]  # type: ignore[arg-type]
        skip = self._record("skip", rounds := _in_turn("skip", skips, measure))
        return engine_at(skip), rounds[skip]

    def _choose_depth(self, envs: AsyncVectorEnvWithSkipping, rounds: list[Round]) -> int:
        """If resets or stalls made the engine's rounds longer, these take as many steps."""
        seconds, steps = self._seconds / _ROUNDS, None
        if statistics.median(found.seconds for found in rounds) > 2 * seconds:
            seconds, steps = self._max_seconds, statistics.median_low(r.steps for r in rounds)
        options = ServerOptions(inference_ms=self._inference_ms, max_message_mb=2**14)
        with EmbeddedServer(options) as server:
            measure = partial(trials.pipeline_round, envs, server.url, seconds=seconds, steps=steps)
            return self._record("pipeline", _in_turn("pipeline", _DEPTHS[: self._count], measure))

    def _record(self, name: str, rounds: Mapping[Any, list[Round]], preferred: Any = None) -> Any:
        """Returns the setting to recommend: of those near the best, `preferred` or the first."""
        rates = self._results[name] = {}
        spread = self._results["spread"][name] = {}
        for value, found in rounds.items():
            rates[value] = sum(r.steps for r in found) / sum(r.seconds for r in found)
            if len(found) > 1:
                spread[value] = [min(r.rate for r in found), max(r.rate for r in found)]
            label = f"{name} {spelled(value)}"
            if any(r.cut_short for r in found) and label not in self._results["cut_short"]:
                self._results["cut_short"].append(label)
        good = [v for v, rate in rates.items() if rate >= _GOOD_ENOUGH * max(rates.values())]
        return preferred if preferred in good else good[0]


def _in_turn(
    name: str, values: Iterable[Any], measure: Callable[[Any], Round]
) -> dict[Any, list[Round]]:
    """Interleaved, so that a noisy moment hits all alike."""
    rounds: dict[Any, list[Round]] = {value: [] for value in values}
    for _ in range(_ROUNDS):
        for value, found in rounds.items():
            found.append(last := measure(value))
            logger.info(
                f"{name} {spelled(value)}: {last.rate:,.0f} steps/s over {last.seconds:.1f} s"
            )
    return rounds
