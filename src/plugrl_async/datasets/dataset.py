"""A `MinariDataset` that knows its tasks, and can be sampled from."""

import os
from collections.abc import Callable
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
from minari import MinariDataset

from plugrl_async.datasets.sampling.cache import Cache
from plugrl_async.datasets.sampling.samples import Samples
from plugrl_async.errors import ConfigError

_OUR_ENVS = "plugrl_async.envs.recovering:make"


class Dataset(MinariDataset):
    def transitions(self, *, cache: str | os.PathLike[str] | None = None) -> Samples:
        """Return every step, for random access, in the order of the episodes.

        `rows[i]` and `rows[array_of_numbers]` give a dict of observations, actions, rewards,
        next_observations, terminated and truncated. A `DataLoader` takes it as it is.

        Args:
            cache: The folder for a copy that is quick to sample from. The first call makes that,
                and later ones add only new episodes. Default: one inside the dataset's.

        Raises:
            StorageError: An episode is damaged, or the cache cannot be written.
        """
        return Samples(self._cache(cache), None)

    def sequences(self, steps: int, *, cache: str | os.PathLike[str] | None = None) -> Samples:
        """As `transitions`, but each sample is `steps` consecutive steps of one episode.

        There is one for each step at which so many begin. A shorter episode has none.

        Raises:
            ConfigError: No episode is that long.
        """
        if not isinstance(steps, Integral) or steps < 1:
            raise ConfigError(f"A sequence has 1 or more steps, not {steps!r}.")
        prepared = self._cache(cache)
        if 0 < (longest := prepared.lengths.max(initial=0)) < steps:
            raise ConfigError(f"No episode has {steps:,} steps. The longest has {longest:,}.")
        return Samples(prepared, int(steps))

    def _cache(self, folder: str | os.PathLike[str] | None) -> Cache:
        given = None if folder is None else Path(folder).expanduser()
        return Cache(self.storage, self.episode_indices, given)

    @property
    def tasks(self) -> list[str]:
        """The games or tasks that its episodes are from."""
        return sorted({task for task in self._episode_tasks() if task is not None})

    def of_task(self, name: str) -> "Dataset":
        """Return the episodes of one of `tasks`, without reading their steps.

        Raises:
            ConfigError: There is no episode of that task.
        """
        chosen = np.array([task == name for task in self._episode_tasks()], bool)
        if not chosen.any():
            raise ConfigError(f"No episode is from {name!r}. The tasks are {self.tasks}.")
        return Dataset(self.storage, self.episode_indices[chosen])

    def _episode_tasks(self) -> list[str | None]:
        return [
            about.get("env") for about in self.storage.get_episode_metadata(self.episode_indices)
        ]

    def filter_episodes(self, condition: Callable[[Any], bool]) -> "Dataset":
        return Dataset(self.storage, super().filter_episodes(condition).episode_indices)

    def recover_environment(self, eval_env: bool = False, **kwargs: Any) -> Any:
        """If these episodes are all of one task of several, such as one Atari game, makes that."""
        is_ours = self.env_spec is not None and self.env_spec.entry_point == _OUR_ENVS
        if is_ours and len(tasks := set(self._episode_tasks())) == 1:
            kwargs.setdefault("task", tasks.pop())
        return super().recover_environment(eval_env, **kwargs)
