"""Scores by task as text, for the terminal and the report."""

from collections.abc import Mapping
from typing import Any

_COLUMNS = {
    "mean_return": "mean return",
    "recent_return": "recent return",
    "normalized_score": "normalised",
}


def task_rows(summary: Mapping[str, Any]) -> list[list[str]]:
    """With a heading. Empty if they would only repeat the run's mean return."""
    tasks = summary.get("tasks") or {}
    normalized = any(row["normalized_score"] is not None for row in tasks.values())
    if len(tasks) < 2 and not normalized:
        return []
    keys = list(_COLUMNS)[: 2 + normalized]
    rows = [["task", "scored", *(_COLUMNS[key] for key in keys)]]
    for task, row in tasks.items():
        cells = ["-" if row[key] is None else f"{row[key]:,.1f}" for key in keys]
        rows.append([task, f"{row['scored_episodes']:,}", *cells])
    return rows


def describe_across(table: Mapping[str, Any]) -> str:
    if not (across := table.get("across_tasks")):
        return ""
    return (
        f"Normalised, over {across['tasks']:d} of {len(table['tasks'])} tasks: median "
        f"{across['median']:.1f}, interquartile mean {across['interquartile_mean']:.1f}."
    )
