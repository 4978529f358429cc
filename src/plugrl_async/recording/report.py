"""Draw a run folder as one HTML page that needs no other file, script or network."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from html import escape
from pathlib import Path
from typing import Any

from plugrl_async.errors import ConfigError
from plugrl_async.recording import charts
from plugrl_async.recording.files import FORMAT_VERSION, older_lines, read_lines, replace_text
from plugrl_async.recording.run_folder import AGENT_VALUES, SERVER_CONFIG, SERVER_TIMELINE
from plugrl_async.recording.tables import describe_across, task_rows

_WHAT_ACTS = ("policy", "agent", "server_host", "server_port")
_STYLE = """
:root{color-scheme:light dark;--ink:#1c2330;--soft:#667085;--line:#d9dee7;
--mark:#2563eb;--bad:#d92d20}
@media(prefers-color-scheme:dark){:root{--ink:#e6eaf2;--soft:#98a2b3;--line:#344054;
--mark:#6ea8fe}}
body{font:15px/1.5 system-ui,sans-serif;color:var(--ink);
max-width:900px;margin:2em auto;padding:0 1em}
h1{overflow-wrap:anywhere;margin-bottom:0;font-size:clamp(1.2em,4vw,1.8em);line-height:1.2}
h2{margin-top:1.8em;font-size:1.15em}
p,th{color:var(--soft)}
.tiles{display:grid;grid-template-columns:repeat(auto-fit,minmax(min(190px,45%),1fr));gap:.7em}
.tiles div{border:1px solid var(--line);border-radius:8px;padding:.6em .8em}
.tiles b{display:block;font-size:1.4em}
time{white-space:nowrap}
table{border-collapse:collapse;width:100%}
td,th{text-align:left;padding:.25em .8em .25em 0;border-bottom:1px solid var(--line);
vertical-align:top}
td:last-child{overflow-wrap:anywhere}
.bar{background:var(--mark);height:.9em;border-radius:2px}
td:has(.bar){width:40%;vertical-align:middle}
pre{white-space:pre-wrap;overflow-wrap:anywhere;font-size:.85em}
.note{border-left:4px solid var(--mark);padding:.3em .8em;color:var(--ink)}
.wide{overflow-x:auto}
"""


def write_report(run: Path, output: Path | None = None) -> Path:
    is_servers = (run / SERVER_CONFIG).exists() and not (run / "client_config.json").exists()
    try:
        name = SERVER_CONFIG if is_servers else "client_config.json"
        config = json.loads((run / name).read_text(encoding="utf-8"))
    except (OSError, ValueError):
        raise ConfigError(f"{run} is not a run folder. Name one under runs/.") from None
    if config.get("format_version", 0) > FORMAT_VERSION:
        raise ConfigError(f"{run} was written by a newer plugrl-async. Upgrade to read it.")
    title = escape(config["exp_name"])
    page = f"""<!doctype html><html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<title>{title}</title><style>{_STYLE}{charts.STYLE}</style>
<h1>{title}</h1>{(_of_server if is_servers else _of_collector)(run, config)}</html>"""
    output = output or run / "report.html"
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        replace_text(output, page)
    except OSError as error:
        raise ConfigError(f"{output} cannot be written: {error}. Pass another --output.") from None
    return output


def _of_server(run: Path, config: Mapping[str, Any]) -> str:
    timeline = list(read_lines(run / SERVER_TIMELINE))
    last = timeline[-1] if timeline else {}
    shown = {"recent return": _number(last.get("recent_return"))}
    shown |= {key: _number(last.get(key)) for key in ("rows", "episodes", "version")}
    return f"""<p>{escape(config["agent"])}, in its latest attempt</p>{_tiles(shown)}
{charts.AXIS_CHOICE}
<h2>Return of the last 100 episodes</h2>{charts.chart(timeline, "recent_return", "rows")}
<h2>Rows per second</h2>{charts.chart(timeline, "rows_per_second", "rows")}
{_agent_curves(run)}"""


def _agent_curves(run: Path) -> str:
    curves: dict[str, list[dict[str, Any]]] = {}
    for line in read_lines(run / AGENT_VALUES):
        for name, value in line["values"].items():
            curves.setdefault(name, []).append(line | {"value": value})
    return "".join(
        f"<h2>The agent's {escape(name)}</h2><p>Last: {_number(points[-1]['value'])}</p>"
        + charts.chart(points, "value", "steps")
        for name, points in curves.items()
    )


def _tiles(shown: Mapping[str, str]) -> str:
    tiles = "".join(f"<div><b>{value}</b>{label}</div>" for label, value in shown.items())
    return f'<div class="tiles">{tiles}</div>'


def _of_collector(run: Path, config: Mapping[str, Any]) -> str:
    summary: dict[str, Any] = {}
    with suppress(OSError, ValueError):
        summary = json.loads((run / "summary.json").read_text(encoding="utf-8"))
    events = [*read_lines(older_lines(run / "events.jsonl")), *read_lines(run / "events.jsonl")]
    timeline = list(read_lines(run / "timeline.jsonl"))
    window = config["options"].get("recorder", {}).get("metric_window", 100)
    shown = {
        "recent return": _number(summary.get("recent_return")),
        "env steps": _number(summary.get("env_steps")),
        "steps per second": _number(summary.get("steps_per_second")),
        "episodes": _number(summary.get("episodes")),
        "skipped": f"{summary.get('skipped_share', 0):.1%}",
        "restarts": _number(summary.get("restarts")),
        "reconnects": _number(summary.get("reconnects")),
        "possibly lost steps": _number(summary.get("possibly_lost_steps")),
    }
    waits = summary.get("seconds_waiting_for", {})
    steps, busy = summary.get("steps_by_env", []), summary.get("seconds_by_env", [])
    costs = {
        f"env {i}, {n:,} steps": 1000 * t / n for i, (n, t) in enumerate(zip(steps, busy)) if n
    }
    slowest = dict(sorted(costs.items(), key=lambda item: -item[1])[:10])
    marks = [event["time"] for event in events if event["kind"] != "lost"]
    bottleneck = escape(summary.get("bottleneck", "unknown"))
    ending = summary.get("reason", "still running, or killed")
    about = f"{config['family']}, {len(steps)} envs, skip {config['options']['skip']}: {ending}"
    return f"""<p>{escape(about)}</p>{_policy_note(config["options"], summary)}{_tiles(shown)}
{charts.AXIS_CHOICE}<h2>Recent return</h2>
<p>The mean of the last {escape(str(window))} episodes of each process. Over the whole run, the mean
is {_number(summary.get("mean_return"))}.</p>
{charts.chart(timeline, "recent_return", "env_steps", marks)}
<h2>Env steps per second</h2>
{charts.chart(timeline, "current_steps_per_second", "env_steps", marks)}
{_agent_curves(run)}{_tasks(summary)}<h2>Where the time went</h2>
<p>What the collector waited for. The bottleneck: {bottleneck}.</p>
{_bars(waits, "s")}<h2>Slowest envs</h2><p>Mean time per step, resets included.</p>
{_bars(slowest, "ms")}<h2>Faults ({len(events)})</h2>{_faults(events)}"""


def _policy_note(options: Mapping[str, Any], summary: Mapping[str, Any]) -> str:
    """Older summaries do not say. A custom runner has no `server_host`, and acts by itself."""
    names_none = "server_host" in options and all(options.get(key) is None for key in _WHAT_ACTS)
    if not summary.get("has_random_policy", names_none):
        return ""
    return (
        '<p class="note">The policy was random, so the return shows no learning. '
        "<code>--policy</code>, <code>--agent</code> or <code>--server-host</code> "
        "names another.</p>"
    )


def _number(value: float | None) -> str:
    if value is None:
        return "none yet"
    return f"{value:,.0f}" if abs(value) >= 100 or value == int(value) else f"{value:.3g}"


def _bars(values: Mapping[str, float], unit: str) -> str:
    most = max(values.values(), default=0) or 1
    rows = (
        f"<tr><td>{escape(label)}<td>{_number(value)} {unit}"
        f'<td><div class="bar" style="width:{100 * value / most:.1f}%"></div>'
        for label, value in values.items()
    )
    return f"<table>{''.join(rows)}</table>"


def _tasks(summary: Mapping[str, Any]) -> str:
    rows = [
        "<tr>" + "".join(f"<{'td' if k else 'th'}>{escape(cell)}" for cell in row)
        for k, row in enumerate(task_rows(summary))
    ]
    table = f'<div class="wide"><table>{"".join(rows)}</table></div>'
    kind = "policy" if summary.get("policies") else "task"
    return f"<h2>Scores by {kind}</h2>{table}<p>{describe_across(summary)}</p>" if rows else ""


def _faults(events: Sequence[Mapping[str, Any]]) -> str:
    rows = []
    for event in events:
        head, _, rest = event["message"].partition("\n")
        text = escape(head)
        if rest:
            text = f"<details><summary>{text}</summary><pre>{escape(rest)}</pre></details>"
        when = datetime.fromtimestamp(event["time"]).strftime("%m-%d %H:%M:%S")
        rows.append(f"<tr><td><time>{when}</time><td>{escape(event['kind'])}<td>{text}")
    return f"<table><tr><th>When<th>Kind<th>What{''.join(rows)}</table>" if rows else "<p>None.</p>"
