"""Run the trials, and present them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from plugrl_async._base.loading import require
from plugrl_async.bench.plan import Search, spelled
from plugrl_async.errors import ConfigError
from plugrl_async.recording.files import plain
from plugrl_async.runner.scores import align

_FLAGS = {"workers": "--num-workers", "skip": "--skip", "pipeline": "over the wire, --pipeline"}


def bench(plan: Search, as_json: bool, plot: Path | None) -> None:
    if plot is not None:
        require("plot", "matplotlib")
        if not plot.parent.is_dir() or plot.suffix.lower() not in (".png", ".svg", ".pdf"):
            raise ConfigError(
                f"--plot {plot} must be a .png, .svg or .pdf in a folder that exists."
            )
    results = plan.run()
    print(json.dumps(plain(results)) if as_json else _table(results))
    if plot is not None:
        _draw(results, plot)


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
    base = peer["steps_per_second"]
    rates = [["setting", "steps/s", "slowest to fastest round", "x Gymnasium"]]
    rates.append([f"Gymnasium Async, {peer['num_envs']} envs", f"{base:,.0f}", "", "1.00"])
    for name, flag in _FLAGS.items():
        for value, rate in results[name].items():
            spread = " to ".join(f"{r:,.0f}" for r in results["spread"][name].get(value, ()))
            rates.append([f"{flag} {spelled(value)}", f"{rate:,.0f}", spread, f"{rate / base:.2f}"])
    parts = [*map(align, (times, slowest, rates))]
    parts.append(
        f"Over the wire, the server took {results['inference_ms']:g} ms a batch. Set "
        "--inference-ms to what yours takes."
    )
    if results["cut_short"]:
        parts.append(
            "These rounds ended before they had held whole episodes and enough stalls, so they may "
            f"miss what those cost: {', '.join(results['cut_short'])}. Raise --max-seconds."
        )
    return "\n\n".join([*parts, f"Recommended: {results['recommended']}"])


def _draw(results: Mapping[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 3.2), layout="constrained")
    first, *others = figure.subplots(1, 4)
    first.stairs(
        results["step_histogram"]["counts"], results["step_histogram"]["edges_ms"], fill=True
    )
    first.set(xscale="log", yscale="symlog", xlabel="step time (ms)", ylabel="steps")
    for axes, name in zip(others, ("workers", "skip", "pipeline"), strict=True):
        rates, spread = results[name], results["spread"][name]
        ranges = [(rate - spread[v][0], spread[v][1] - rate) for v, rate in rates.items() if spread]
        axes.bar([*map(spelled, rates)], [*rates.values()], yerr=[*zip(*ranges)] or None)
        axes.axhline(
            results["gymnasium_async"]["steps_per_second"], color="gray", label="Gymnasium Async"
        )
        axes.set(xlabel=name, ylabel="steps/s")
    others[0].legend(loc="lower right")
    figure.savefig(path)
