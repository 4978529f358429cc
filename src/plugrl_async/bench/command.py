"""Run the trials, and present them."""

import json
import statistics
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from loguru import logger

from plugrl_async._base.loading import require
from plugrl_async._base.system import usable_cores
from plugrl_async.bench import trials
from plugrl_async.errors import ConfigError
from plugrl_async.recording.files import plain
from plugrl_async.runner import factories
from plugrl_async.runner.options import EngineOptions
from plugrl_async.runner.scores import align
from plugrl_async.server.embedded import EmbeddedServer
from plugrl_async.server.options import ServerOptions
from plugrl_async.vector.engine import AsyncVectorEnvWithSkipping
from plugrl_async.vector.shared.rows import skip_count

_SKIPS = (0.0, 0.05, 0.1, 0.25, 0.5)
_DEPTHS = (1, 2, 3)
_REPEATS = 2
_GOOD_ENOUGH = 0.95  # of the best rate: the smallest setting that reaches this is recommended
_MAX_PROCESSES = 32  # Gymnasium starts one per env


def bench(
    options: EngineOptions, seconds: float, inference_ms: float, as_json: bool, plot: Path | None
) -> None:
    if plot is not None:
        require("plot", "matplotlib")
        if not plot.parent.is_dir() or plot.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise ConfigError(
                f"--plot {plot} must be a .png, .svg or .pdf in a folder that exists."
            )
    results = _measure(options, seconds, inference_ms)
    print(json.dumps(plain(results)) if as_json else _table(results))
    if plot is not None:
        _draw(results, plot)


def _measure(options: EngineOptions, seconds: float, inference_ms: float) -> dict[str, Any]:
    count, cores = options.num_envs, usable_cores()
    env_fns = [factories.factory(options, spot) for spot in factories.spots(options)]
    arguments: dict[str, Any] = factories.engine_arguments(options) | {
        "autoreset_mode": "SameStep",
        "on_error": "raise",
    }

    def engine(workers: int, skip: float) -> AsyncVectorEnvWithSkipping:
        logger.info(f"Building {count} envs in {workers} workers")
        return AsyncVectorEnvWithSkipping(
            env_fns, **{**arguments, "num_workers": workers, "skip": skip}
        )

    def compare(name: str, values: Any, rate: Callable[[Any], float]) -> dict[Any, float]:
        rates: dict[Any, list[float]] = {value: [] for value in values}
        for _ in range(_REPEATS):  # interleaved, so that a noisy moment hits all alike
            for value in rates:
                rates[value].append(rate(value))
                logger.info(f"{name} {value}: {rates[value][-1]:,.0f} steps/s")
        return {value: statistics.fmean(found) for value, found in rates.items()}

    results: dict[str, Any] = {"num_envs": count, "cores": cores, "workers": {}}
    fixed = arguments["num_workers"]
    for workers in sorted(
        {min(count, n) for n in ([fixed] if fixed else [cores // 2 or 1, cores, 2 * cores])}
    ):
        with engine(workers, 0.0) as envs:
            timings = trials.Timings(envs)
            envs.reset(seed=0)
            rate = results["workers"][workers] = trials.steps_per_second(envs, seconds)
            logger.info(f"workers {workers}: {rate:,.0f} steps/s")
            if workers <= cores or "step_ms" not in results:  # more would time each other
                results |= timings.results()
    workers = _smallest_good(results["workers"])
    with engine(workers, _SKIPS[-1]) as envs:
        envs.reset(seed=0)

        def at_skip(skip: float) -> float:
            envs.skip = skip
            return trials.steps_per_second(envs, seconds / _REPEATS)

        results["skip"] = compare(
            "skip", [s for s in _SKIPS if not s or skip_count(s, count)], at_skip
        )
        envs.skip = skip = _smallest_good(results["skip"])
        with EmbeddedServer(
            ServerOptions(inference_ms=inference_ms, max_message_mb=2**14)
        ) as server:
            results["pipeline"] = compare(
                "pipeline",
                _DEPTHS[:count],
                lambda depth: trials.pipeline_rate(envs, server.url, depth, seconds / _REPEATS),
            )
    peers = env_fns[:_MAX_PROCESSES]
    logger.info(f"Building {len(peers)} envs in Gymnasium's AsyncVectorEnv")
    results["gymnasium_async"] = {
        "num_envs": len(peers),
        "steps_per_second": trials.gymnasium_rate(peers, seconds),
    }
    depth = _smallest_good(results["pipeline"])
    results["recommended"] = (
        f"--num-envs {count} --num-workers {workers} --skip {skip:g} --pipeline {depth}"
    )
    return results


def _smallest_good(rates: Mapping[Any, float]) -> Any:
    return min(value for value, rate in rates.items() if rate >= _GOOD_ENOUGH * max(rates.values()))


def _table(results: Mapping[str, Any]) -> str:
    times = [["ms", "median", "p90", "p99", "max"]]
    times += [
        [n, *(f"{v:.3f}" for v in results[f"{n}_ms"].values())]
        for n in ("step", "reset")
        if results[f"{n}_ms"]
    ]
    slowest = [["slowest envs", "mean ms", "steps over 5x the median"]]
    slowest += [
        [str(e["env"]), f"{e['mean_ms']:.3f}", f"{e['straggling_share']:.1%}"]
        for e in results["slowest_envs"]
    ]
    peer = results["gymnasium_async"]
    settings = {f"Gymnasium Async, {peer['num_envs']} envs": peer["steps_per_second"]}
    for name, flag in (
        ("workers", "--num-workers"),
        ("skip", "--skip"),
        ("pipeline", "over the wire, --pipeline"),
    ):
        settings |= {f"{flag} {value:g}": rate for value, rate in results[name].items()}
    rates = [["setting", "steps/s", "x Gymnasium"]]
    rates += [
        [name, f"{r:,.0f}", f"{r / peer['steps_per_second']:.2f}"] for name, r in settings.items()
    ]
    return "\n\n".join(
        [*map(align, (times, slowest, rates)), f"Recommended: {results['recommended']}"]
    )


def _draw(results: Mapping[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 3.2), layout="constrained")
    first, *others = figure.subplots(1, 4)
    first.stairs(
        results["step_histogram"]["counts"], results["step_histogram"]["edges_ms"], fill=True
    )
    first.set(xscale="log", yscale="symlog", xlabel="step time (ms)", ylabel="steps")
    for axes, name in zip(others, ("workers", "skip", "pipeline"), strict=True):
        axes.bar([f"{value:g}" for value in results[name]], list(results[name].values()))
        axes.axhline(
            results["gymnasium_async"]["steps_per_second"], color="gray", label="Gymnasium Async"
        )
        axes.set(xlabel=name, ylabel="steps/s")
    others[0].legend(loc="lower right")
    figure.savefig(path)
