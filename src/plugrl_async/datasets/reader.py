"""What the readers of both formats do alike: be a `MinariStorage` that is never written to."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import pyarrow as pa
from minari.dataset.minari_storage import MinariStorage
from minari.serialization import deserialize_space

from plugrl_async._base.spaces import Tree
from plugrl_async.errors import StorageError

_DAMAGE = (OSError, ValueError, LookupError, TypeError, AttributeError, pa.ArrowException)


@contextmanager
def reading(what: str) -> Iterator[None]:
    """Turns whatever a damaged file leads to into one line."""
    try:
        yield
    except _DAMAGE as error:
        raise StorageError(f"{what} cannot be read: {' '.join(str(error).split())}") from error


class Reader(MinariStorage):
    """It shows the episodes that were saved when it was opened."""

    def __init__(self, data: Path, metadata: dict[str, Any]) -> None:
        with reading(str(data / "metadata.json")):
            keys = "observation_space", "action_space"
            spaces = {key: deserialize_space(metadata[key]) for key in keys}
        super().__init__(data, *spaces.values(), jpeg_encoding=False)
        self.FORMAT = "arrow"  # in which Minari writes what it makes from this one
        self._observations, self._actions = map(Tree, spaces.values())
        people = {key: set(metadata[key]) for key in ("author", "author_email") if key in metadata}
        self._metadata: dict[str, Any] = metadata | spaces | people

    @property
    def metadata(self) -> dict[str, Any]:
        return dict(self._metadata)

    def get_episodes(self, episode_indices: Iterable[int]) -> Iterator[dict[str, Any]]:
        return self._each(self._episode, episode_indices)

    def get_episode_metadata(self, episode_indices: Iterable[int]) -> Iterator[dict[str, Any]]:
        return self._each(self._about, episode_indices)

    def _each(self, read: Any, numbers: Iterable[int]) -> Iterator[dict[str, Any]]:
        for number in map(int, numbers):
            if not 0 <= number < self._metadata["total_episodes"]:
                raise IndexError(f"There is no episode {number}.")
            with reading(f"Episode {number} of {self.data_path}"):
                found = read(number)
            yield found | {"id": number}

    @abstractmethod
    def has_checksum(self, number: int) -> bool:
        """Whether any damage to this episode's values would be noticed."""

    @abstractmethod
    def lasting_name(self, number: int, about: dict[str, Any]) -> object:
        """What tells this episode from all others, however the dataset grows."""

    @abstractmethod
    def _episode(self, number: int) -> dict[str, Any]: ...

    @abstractmethod
    def _about(self, number: int) -> dict[str, Any]: ...

    @classmethod
    def _create(cls, *_: Any, **__: Any) -> NoReturn:
        raise StorageError("open_dataset only reads. To add episodes, collect with --dataset.")

    update_episodes = update_episode_metadata = update_metadata = _create
