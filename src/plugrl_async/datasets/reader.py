"""What the readers of both formats do alike: be a `MinariStorage` that is never written to."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import pyarrow as pa
from minari.dataset.minari_storage import MinariStorage
from minari.serialization import deserialize_space

from plugrl_async._base.spaces import Tree
from plugrl_async.datasets.joining import Numbering, join_abouts, join_entries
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
    """It shows the episodes that were saved when it was opened.

    A subclass reads entries. Most episodes are one entry, and a resumed one is several.
    """

    def __init__(
        self, data: Path, metadata: dict[str, Any], links: Iterable[Sequence[int]]
    ) -> None:
        """`metadata` counts entries as episodes. `links` is that of `Numbering`."""
        self._numbering = Numbering(metadata["total_episodes"], links)
        metadata = metadata | {"total_episodes": self._numbering.episodes}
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
        join = partial(join_entries, observations=self._observations, actions=self._actions)
        return self._each(self._steps, join, episode_indices)

    def get_episode_metadata(self, episode_indices: Iterable[int]) -> Iterator[dict[str, Any]]:
        return self._each(self._about, join_abouts, episode_indices)

    def _each(self, read: Any, join: Any, numbers: Iterable[int]) -> Iterator[dict[str, Any]]:
        for number in map(int, numbers):
            if not 0 <= number < self._metadata["total_episodes"]:
                raise IndexError(f"There is no episode {number}.")
            with reading(f"Episode {number} of {self.data_path}"):
                found = join([*map(read, self._numbering.entries_of(number))])
            yield found | {"id": number}

    def has_checksum(self, number: int) -> bool:
        """Whether any damage to this episode's values would be noticed."""
        return all(map(self._has_checksum, self._numbering.entries_of(number)))

    def lasting_name(self, number: int, about: dict[str, Any]) -> object:
        """What tells this episode from all others, however the dataset grows."""
        return self._lasting_name(self._numbering.entries_of(number)[0], about)

    @abstractmethod
    def _has_checksum(self, number: int) -> bool:
        """Like the methods below, it takes an entry's number."""

    @abstractmethod
    def _lasting_name(self, number: int, about: dict[str, Any]) -> object: ...

    @abstractmethod
    def _steps(self, number: int) -> dict[str, Any]: ...

    @abstractmethod
    def _about(self, number: int) -> dict[str, Any]: ...

    @classmethod
    def _create(cls, *_: Any, **__: Any) -> NoReturn:
        raise StorageError("open_dataset only reads. To add episodes, collect with --dataset.")

    update_episodes = update_episode_metadata = update_metadata = _create
