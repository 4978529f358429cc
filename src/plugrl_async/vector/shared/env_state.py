"""What `get_state` returns for each env, and what says where it fits."""

from typing import NamedTuple

from plugrl_async.transitions.steps import Progress


class EnvState(NamedTuple):
    """All that decides one env's future. Pickle it, and hand it to `set_state`.

    Its fields are not public.
    """

    kind: str
    data: bytes  # a compressed pickle, which only a worker opens
    has_ended: bool  # the env's next step is a reset
    progress: Progress

    def __repr__(self) -> str:
        return f"<EnvState after {self.progress.length:,} steps of an episode>"


class Kind(NamedTuple):
    """Of a live env."""

    text: str  # a state fits if it has the same
    is_known: bool  # it has no code of the user's, so the text never changes


class Refusal(NamedTuple):
    """In place of an env's state or kind."""

    why: str
