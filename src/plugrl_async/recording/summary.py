"""Merge the counts of several processes, and of a run's earlier attempts, into a summary."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from plugrl_async.recording.stats import SUMMED, Stats

_WAITS = {"envs": "env_wait", "network": "network", "server": "server_wait", "disk": "disk_wait"}


def summarize(snapshots: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Of processes that run side by side, after those whose snapshot says "earlier"."""
    total = {name: sum(s[name] for s in snapshots) for name in SUMMED}
    seconds = max((s["seconds"] for s in snapshots if "earlier" not in s), default=0.0)
    seconds += sum(s["seconds"] for s in snapshots if "earlier" in s)
    faults = sum((Counter(s["faults"]) for s in snapshots), Counter())
    capacity = sum(s["seconds"] * s["num_workers"] for s in snapshots)
    busy = sum(sum(s["busy"]) for s in snapshots)
    working = sum(sum(s["busy"]) for s in snapshots if s["num_workers"])
    spent = {name: total[key] for name, key in _WAITS.items()}
    # While the workers have no idle time, waiting for the server costs nothing.
    saturated = working > 0.85 * capacity and spent["server"] < 0.85 * sum(spent.values())
    return {
        "env_steps": total["env_steps"],
        "seconds": seconds,
        "steps_per_second": _ratio(total["env_steps"], seconds) or 0.0,
        "episodes": total["episodes"],
        **_scores(snapshots),
        "success_rate": _ratio(total["successes"], total["episodes"]) if total["judged"] else None,
        "skipped_share": _ratio(total["skipped"], total["skipped"] + total["rows"]) or 0.0,
        "startup_seconds": max((s["startup"] for s in snapshots), default=0.0),
        "bottleneck": "envs" if saturated else max(spent, key=spent.__getitem__),
        "seconds_waiting_for": spent,
        "env_seconds": busy,
        "sent_bytes": total["sent_bytes"],
        "faults": dict(faults),
        "restarts": sum(n for kind, n in faults.items() if kind != "recycle"),
        "lost_episodes": total["markers"],
        "reconnects": total["reconnects"],
        "possibly_lost_steps": total["possibly_lost"],
        "saved_episodes": total["saved_episodes"],
        "saved_steps": total["saved_steps"],
        "unsaved_steps": total["unsaved_steps"],
    }


def snapshot_from(summary: Mapping[str, Any]) -> dict[str, Any]:
    """Undo `summarize`, for the earlier attempts of a run. The histograms start anew."""

    def scores(part: Mapping[str, Any]) -> dict[str, Any]:
        scored, recent = part.get("scored_episodes", 0), part.get("recent_return")
        total = scored * (part.get("mean_return") or 0.0)
        return {
            "scored": scored,
            "score_sum": total,
            "recent_scores": [] if recent is None else [recent],
        }

    snapshot = Stats().snapshot() | scores(summary) | {"earlier": True, "startup": 0.0}
    names = {"possibly_lost": "possibly_lost_steps", "markers": "lost_episodes"}
    for key in (*SUMMED, "seconds", "faults"):
        snapshot[key] = summary.get(names.get(key, key), snapshot[key])
    for name, seconds in summary.get("seconds_waiting_for", {}).items():
        snapshot[_WAITS[name]] = seconds
    rate, skipped = summary.get("success_rate"), summary.get("skipped_share", 0.0)
    return snapshot | {
        "successes": round((rate or 0.0) * snapshot["episodes"]),
        "judged": int(rate is not None),
        "rows": snapshot["env_steps"],
        "skipped": snapshot["env_steps"] * skipped / max(1 - skipped, 1e-9),
        "steps": summary.get("steps_by_env", []),
        "busy": summary.get("seconds_by_env", []),
        "tasks": {task: scores(row) for task, row in summary.get("tasks", {}).items()},
        "policies": {
            name: scores(row) | {"transitions": row["transitions"]}
            for name, row in summary.get("policies", {}).items()
        },
    }


def summarize_tasks(snapshots: Sequence[Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    return {task: _scores(parts) for task, parts in _by_name(snapshots, "tasks").items()}


def summarize_policies(snapshots: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The part of a summary that only a run of games has."""
    policies = {
        name: _scores(parts) | {"transitions": sum(part["transitions"] for part in parts)}
        for name, parts in _by_name(snapshots, "policies").items()
    }
    return {"policies": policies} if policies else {}


def _by_name(snapshots: Sequence[Mapping[str, Any]], key: str) -> dict[str, list[Any]]:
    parts: dict[str, list[Any]] = {}
    for snapshot in snapshots:
        for name, scores in snapshot.get(key, {}).items():
            parts.setdefault(name, []).append(scores)
    return parts


def _scores(parts: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    scored, recent = sum(p["scored"] for p in parts), [s for p in parts for s in p["recent_scores"]]
    return {
        "scored_episodes": scored,
        "mean_return": _ratio(sum(part["score_sum"] for part in parts), scored),
        "recent_return": _ratio(sum(recent), len(recent)),
    }


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole and np.isfinite(part) else None
