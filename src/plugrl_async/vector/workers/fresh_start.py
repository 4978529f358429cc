"""Prepare a worker that has inherited nothing: the program's set-up, then its factories."""

import sys
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

from plugrl_async._base.memory import Arena, Region
from plugrl_async._base.system import allow_descriptors
from plugrl_async.vector.shared.factories import Loader, Pickled
from plugrl_async.vector.shared.setup import Setup
from plugrl_async.vector.workers.outbox import Outbox


def load_factories(
    arena: Arena, outbox: Outbox, pickled: dict[int, Pickled], setup: Setup, data: Region | None
) -> dict[int, Callable[[], Any]]:
    """Each is unpickled anew whenever it is called."""
    setup.apply()
    setup.logs.apply(outbox.log)
    loader = Loader(arena, data)
    if data is not None:
        allow_descriptors(len(pickled))  # each env's mapping holds one

    def make(sent: Pickled) -> Any:
        modules = len(sys.modules)
        try:
            factory = loader.load(sent)
        except Exception:
            raise RuntimeError(
                "The factory could not be loaded in the worker. Define it in a module that can be "
                f"imported there.\n{traceback.format_exc(limit=0)}"
            ) from None
        if len(sys.modules) != modules:
            setup.logs.apply(outbox.log)
        env = factory()
        setup.logs.follow_loguru(outbox.log)
        return env

    return {unit: partial(make, sent) for unit, sent in pickled.items()}
