"""Scores by task and across tasks. Those of an evaluation have 95% confidence intervals."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from plugrl_async.envs.family import Family
from plugrl_async.recording.tables import describe_across

_Z = statistics.NormalDist().inv_cdf(0.975)
_SMALL_T = {1: 12.7062, 2: 4.3027, 3: 3.1824, 4: 2.7764}


def _student(freedom: int) -> float:
    """Student's t at 97.5%, by its series in 1/freedom, which is within 0.1% from 5 on."""
    z, n = _Z, freedom
    terms = (z**3 + z) / 4, (5 * z**5 + 16 * z**3 + 3 * z) / 96
    third = (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384
    return _SMALL_T.get(n, z + terms[0] / n + terms[1] / n**2 + third / n**3)


def mean_interval(values: Sequence[float]) -> list[float] | None:
    if len(values) < 2 or not all(map(math.isfinite, values)):
        return None
    half = _student(len(values) - 1) * statistics.stdev(values) / math.sqrt(len(values))
    return [statistics.fmean(values) - half, statistics.fmean(values) + half]


def wilson_interval(successes: int, count: int) -> list[float]:
    centre = (successes + _Z**2 / 2) / (count + _Z**2)
    half = _Z * math.sqrt(successes * (count - successes) / count + _Z**2 / 4) / (count + _Z**2)
    return [max(0.0, centre - half), min(1.0, centre + half)]


def _scores(episodes: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    returns = [episode["return"] for episode in episodes]
    successes = sum(bool(episode["success"]) for episode in episodes)
    judged = any(episode["success"] is not None for episode in episodes)
    scores = {
        "episodes": len(episodes),
        "mean_return": statistics.fmean(returns),
        "return_interval": mean_interval(returns),
        "success_rate": successes / len(episodes) if judged else None,
        "success_interval": wilson_interval(successes, len(episodes)) if judged else None,
    }
    if all(episode["normalized"] is not None for episode in episodes):
        normalized = [episode["normalized"] for episode in episodes]
        scores["normalized_score"] = statistics.fmean(normalized)
        scores["normalized_interval"] = mean_interval(normalized)
    return scores


def score_table(episodes: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    episodes = sorted(episodes, key=lambda episode: episode["seed"])
    labels = dict.fromkeys(episode["task"] for episode in episodes)
    tasks = {task: _scores([e for e in episodes if e["task"] == task]) for task in labels}
    return _by_policy(episodes) | {
        "overall": _scores(episodes) if episodes else None,
        "tasks": tasks,
        "across_tasks": across_tasks(tasks),
        "episodes": episodes,
    }


def _by_policy(games: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The agents of one game are not independent, so a game counts once for each policy."""
    returns: dict[str, list[Mapping[str, Any]]] = {}
    for game in games:
        for name, mean in game.get("policies", {}).items():
            returns.setdefault(name, []).append({**game, "return": mean})
    policies = {name: _scores(returns[name]) for name in sorted(returns)}
    return {"policies": policies} if policies else {}


def across_tasks(tasks: Mapping[str, Mapping[str, Any]]) -> dict[str, Any] | None:
    """The median and interquartile mean of the normalised scores, for several tasks."""
    scores = sorted(s for row in tasks.values() if (s := row.get("normalized_score")) is not None)
    if len(tasks) < 2 or not scores:
        return None
    middle = scores[len(scores) // 4 : len(scores) - len(scores) // 4]
    median, mean = statistics.median(scores), statistics.fmean(middle)
    return {"tasks": len(scores), "median": median, "interquartile_mean": mean}


def task_table(tasks: dict[str, dict[str, Any]], family: Family) -> dict[str, Any]:
    """The part of a run's summary that is by task."""
    for task, row in tasks.items():
        mean = row["mean_return"]
        row["normalized_score"] = None if mean is None else family.normalized_task_score(task, mean)
    return {"tasks": tasks, "across_tasks": across_tasks(tasks)}


def format_scores(table: Mapping[str, Any]) -> str:
    def cell(scores: Mapping[str, Any], key: str, interval: str, form: str) -> str:
        bounds = scores.get(interval)
        value = format(scores[key], form) if scores.get(key) is not None else "-"
        return f"{value} [{bounds[0]:{form}}, {bounds[1]:{form}}]" if bounds else value

    kind, named = "policy", table.get("policies")
    if named is None:
        kind, named = "task", dict(table["tasks"])
        if len(named) > 1:
            named["all tasks"] = table["overall"]
    rows = [[kind, "episodes", "return [95%]", "success [95%]", "normalised [95%]"]]
    for task, scores in named.items():
        rows.append([task, str(scores["episodes"])])
        rows[-1].append(cell(scores, "mean_return", "return_interval", ".2f"))
        rows[-1].append(cell(scores, "success_rate", "success_interval", ".0%"))
        rows[-1].append(cell(scores, "normalized_score", "normalized_interval", ".1f"))
    filled = [k for k in range(len(rows[0])) if k < 3 or any(row[k] != "-" for row in rows[1:])]
    lines = [align([[row[k] for k in filled] for row in rows]), describe_across(table)]
    return "\n".join(filter(None, lines))


def align(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
