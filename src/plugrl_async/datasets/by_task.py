"""A `MinariDataset` that knows which task its episodes are from."""

from collections.abc import Callable
from typing import Any

from minari import MinariDataset

_OUR_ENVS = "plugrl_async.envs.recovering:make"


class Dataset(MinariDataset):
    def filter_episodes(self, condition: Callable[[Any], bool]) -> "Dataset":
        return Dataset(self.storage, super().filter_episodes(condition).episode_indices)

    def recover_environment(self, eval_env: bool = False, **kwargs: Any) -> Any:
        """If these episodes are all of one task of several, such as one Atari game, makes that."""
        if self.env_spec is not None and self.env_spec.entry_point == _OUR_ENVS:
            said = self.storage.get_episode_metadata(self.episode_indices)
            if len(tasks := {about.get("env") for about in said}) == 1:
                kwargs.setdefault("task", tasks.pop())
        return super().recover_environment(eval_env, **kwargs)
