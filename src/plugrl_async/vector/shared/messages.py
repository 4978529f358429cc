"""What travels on the two private sockets between the parent and each of its own workers.

Commands go down the first socket. Up it come only stack dumps.
The second carries the worker's replies: whatever has no place in the shared rows.
"""

import pickle
import signal
import struct
from typing import Any

from plugrl_async._base import pickling

COMMAND = struct.Struct("=QQII")
"""The payload's size, a ticket, an action region, and a chunk's length or 0.

A command with the ticket of the one before is a repeat, and is ignored. Without a region the
payload is a pickle. With one it is a step: a byte for each env of the worker, or nothing for all.
"""
REPLY_SIZE = struct.Struct("=Q")  # the size of the pickle that follows
DUMP_SIGNAL = getattr(signal, "SIGUSR2", None)


_common: pickling.CommonObjects | None = None


def command(*message: Any, ticket: int = 0, is_plain: bool = False) -> bytes:
    payload = pickle.dumps(message, 5) if is_plain else pickling.dumps(message)
    return COMMAND.pack(len(payload), ticket, 0, 0) + payload


def share_with_parent(common: pickling.CommonObjects) -> None:
    """In a worker that is a fork."""
    global _common
    _common = common


def dumps(value: Any) -> bytes:
    """For an env's own objects, inside a reply. If they fail to load, the parent knows the env."""
    try:
        return pickle.dumps(value, 5)
    except Exception:  # a lambda, or a class that came from the parent's __main__
        return pickling.dumps(value, _common)
