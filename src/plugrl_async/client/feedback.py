"""Turn a group's finished steps into a feedback, with no row that a server must not learn from."""

import time

import numpy as np

from plugrl_async.client.framing import Framer
from plugrl_async.client.plan import Group, Plan
from plugrl_async.client.run import Run
from plugrl_async.errors import EnvError, ProtocolError
from plugrl_async.transitions.steps import are_steps
from plugrl_async.vector.delivery import Delivery
from plugrl_async.vector.shared.rows import count
from plugrl_async.vector.source import usable_rewards


def prepare_feedback(
    run: Run, plan: Plan, framer: Framer, group: Group
) -> tuple[bytes, np.ndarray]:
    """Take the group's results. Returns the message, and a mask of the envs that were delivered."""
    stats, source, began = run.stats, run.envs.source, time.perf_counter()
    delivery, fed = run.take(group.members, run.envs.counts_lag)
    stats.rows += count(delivery.mask)
    stats.skipped += count(group.members & source.table.pending)
    if not source.refuses_wild_rewards:
        _check_rewards(delivery.rewards)
    if plan.step_info:
        message = framer.feedback(delivery, group, fed)
        # Our server may keep a step from its hook until it knows that the episode goes on.
        held_back = delivery.steps() * ~delivery.ended if delivery.any_ended else delivery.steps()
        run.receipts.fed_back(fed, held_back)
    else:
        message = framer.feedback(delivery, group, _only_steps(run, plan, framer, delivery, fed))
        run.receipts.fed_back(fed)
    stats.network += time.perf_counter() - began
    return message, delivery.mask


def _only_steps(
    run: Run, plan: Plan, framer: Framer, delivery: Delivery, fed: np.ndarray
) -> np.ndarray:
    """A plain server trains on every row. So a restarted env goes on under a fresh index."""
    markers = fed & ~are_steps(delivery.reset_only, delivery.restarted)
    if 1 not in markers.tobytes():
        return fed
    if not plan.lockstep:
        framer.give_up(markers.nonzero()[0])
        return fed ^ markers
    need = "A lockstep server needs a row of every env in every step."
    invented = "restart as a truncated step with reward 0, which never happened."
    if not run.settings.restarts_in_lockstep:
        ids = tuple(markers.nonzero()[0].tolist())
        raise EnvError(
            f"Env {ids[0]} has failed, as the log tells. {need} So it would get a {invented} "
            "Mend the env, or accept such steps with --on-error restart.",
            ids,
        )
    run.warn_once(f"{need} So it gets each {invented}")
    return fed


def _check_rewards(rewards: np.ndarray) -> None:
    if 0 in (usable := usable_rewards(rewards)).tobytes():
        raise ProtocolError(
            f"Env {usable.argmin()} returned a reward that is NaN or infinite, which would ruin "
            "the server's run. Mend the env."
        )
