"""Scores by task or by policy as text, for the terminal and the report."""

from collections.abc import Mapping
from typing import Any

_COLUMNS = {
    "mean_return": "mean return",
    "recent_return": "recent return",
    "normalized_score": "normalised",
}


def task_rows(summary: Mapping[str, Any]) -> list[list[str]]:
    """With a heading. Empty if they would only repeat the run's mean return."""
    if policies := summary.get("policies"):
        return _policy_rows(policies)
    tasks = summary.get("tasks") or {}
    normalized = any(row["normalized_score"] is not None for row in tasks.values())
    if len(tasks) < 2 and not normalized:
        return []
    keys = list(_COLUMNS)[: 2 + normalized]
    rows = [["task", "scored", *(_COLUMNS[key] for key in keys)]]
    for task, row in tasks.items():
        rows.append([task, f"{row['scored_episodes']:,}", *_cells(row, keys, ",.1f")])
    return rows


def _policy_rows(policies: Mapping[str, Any]) -> list[list[str]]:
    keys = list(_COLUMNS)[:2]
    rows = [["policy", "transitions", "agents' episodes", *(_COLUMNS[key] for key in keys)]]
    for name, row in policies.items():
        counts = f"{row['transitions']:,}", f"{row['scored_episodes']:,}"
        rows.append([name, *counts, *_cells(row, keys, ",.2f")])
    return rows


def _cells(row: Mapping[str, Any], keys: list[str], form: str) -> list[str]:
    return ["-" if row[key] is None else format(row[key], form) for key in keys]


def describe_across(table: Mapping[str, Any]) -> str:
    if not (across := table.get("across_tasks")):
        return ""
    return (
        f"Normalised, over {across['tasks']:d} of {len(table['tasks'])} tasks: median "
        f"{across['median']:.1f}, interquartile mean {across['interquartile_mean']:.1f}."
    )
