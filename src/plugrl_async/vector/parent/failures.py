"""Count each env's failures, and give up on one that restarting does not help."""

import numpy as np

from plugrl_async.errors import EnvError

_HEALTHY_STEPS = 100  # these, or one whole episode, clear an env's record of failures
_LONG_STEPS = 10_000  # failures that are fewer steps apart count until an episode is finished


class Failures:
    def __init__(self, restarts: int) -> None:
        self._restarts = restarts
        self._in_a_row: dict[int, list[int]] = {}  # env key -> [failures, good steps since]
        self.unfinished: dict[int, list[int]] = {}  # the same since its last episode's end

    def add(self, env_key: int, error: EnvError) -> None:
        """Raises if that is one too many."""
        for record, allowed, how in (
            (self._in_a_row, self._restarts, "in a row"),
            (self.unfinished, 3 * self._restarts, "without finishing an episode"),
        ):
            record[env_key] = [failures := record.get(env_key, [0])[0] + 1, 0]
            if failures > allowed:
                raise type(error)(
                    f"Env {env_key} failed {failures} times {how}, so restarting does not help. "
                    f"Mend the cause, or raise max_restarts. The last time: {error}",
                    error.env_ids,
                ) from error.__cause__

    def count_steps(self, steps: np.ndarray, ended: set[int]) -> None:
        for record, enough in ((self._in_a_row, _HEALTHY_STEPS), (self.unfinished, _LONG_STEPS)):
            for env_key, counts in list(record.items()):
                counts[1] += int(steps[env_key])
                if env_key in ended or counts[1] >= enough:
                    del record[env_key]
