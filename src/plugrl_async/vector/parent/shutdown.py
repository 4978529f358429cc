"""Have the workers close their envs, give each env its time, and name those that run out of it."""

from time import monotonic, sleep

from loguru import logger

from plugrl_async.vector.parent.handle import Handle
from plugrl_async.vector.parent.workers import Workers, name_envs
from plugrl_async.vector.shared.rows import CLOSED, CLOSING, Rows

STEP_GRACE = 3.0  # seconds for a step that is running
CLOSE_GRACE = 30.0  # the least for each env's close(), and for a worker to exit after the last


def close_workers(
    workers: Workers, rows: Rows | None, timeout: float | None, env_seconds: float
) -> None:
    """Give each env's close() `env_seconds`. A `timeout` bounds the whole instead."""
    handles, began = workers.handles, monotonic()
    descendants = {handle: handle.helper.descendants() for handle in handles if handle.helper}

    def has_time(handle: Handle) -> bool:
        if timeout is not None or rows is None:
            return monotonic() < began + (timeout or 0)
        phases = rows.phase[handle.span]
        closes = rows.since[handle.span][phases >= CLOSING]
        if not len(closes):
            return monotonic() < began + STEP_GRACE + 1
        seconds = max(env_seconds, CLOSE_GRACE) if CLOSING in phases else CLOSE_GRACE
        return monotonic() < closes.max() + seconds

    def lives(handle: Handle) -> bool:
        alive = handle.lives()
        handle.read(lambda *_: None)  # for its last log lines, and to make room for more
        return alive

    alive = [handle for handle in handles if lives(handle)]
    try:
        if rows is not None:
            rows.closing[0] = 1
        for handle in alive:
            handle.tell("close", STEP_GRACE if timeout is None else timeout / 2)
        while [handle for handle in alive if lives(handle) and has_time(handle)]:
            sleep(0.003)
    finally:
        for handle in handles:
            handle.end(5.0, descendants.get(handle, ()))
    if rows is not None and timeout != 0:
        env_keys = [
            env_key for handle in alive if handle.ready for env_key in workers.env_keys_of(handle)
        ]
        if cut := workers.ids_of(
            sorted(env_key for env_key in env_keys if rows.phase[env_key] != CLOSED)
        ):
            logger.warning(
                f"{name_envs(cut)} did not close in time, so what they had yet to write is lost. "
                "reset_timeout is each env's time for that, and close(timeout=...) that of all."
            )
