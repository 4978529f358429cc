"""`open_dataset`. Importing this also lets `minari.load_dataset` open the shards format."""

import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from plugrl_async._base.loading import require
from plugrl_async.datasets.folder import datasets_in, format_of, policy_folders, read_metadata
from plugrl_async.errors import ConfigError

if TYPE_CHECKING:
    from plugrl_async.datasets.dataset import Dataset


def open_dataset(path: str | os.PathLike[str], policy: str | None = None) -> "Dataset":
    """Open a dataset of either format for reading, with the episodes that are saved so far.

    Args:
        path: The folder that `--dataset` named.
        policy: For a game with several policies, the one whose agents' episodes are wanted.

    Raises:
        ConfigError: There is no dataset, or the `dataset` extra is missing.
        StorageError: The dataset is damaged. Reading a damaged episode raises this too.
    """
    require("dataset", "minari", "pyarrow")
    from plugrl_async.datasets.dataset import Dataset
    from plugrl_async.datasets.minari_reader import MinariReader
    from plugrl_async.datasets.reader import reading

    folder = Path(path).expanduser().absolute()
    try:
        if folder.name == "data" and (folder / "metadata.json").exists():
            folder = folder.parent
        folders = datasets_in(_folder_of(policy, folder))
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}.") from None
    if not folders:
        raise ConfigError(f"There is no dataset in {path}. Name the folder that --dataset named.")
    kind = format_of(read_metadata(folders[0]))
    data = folders[0] / "data"
    with reading(str(data / "metadata.json")):
        if kind == "minari":
            return Dataset(MinariReader(folders))
        return Dataset(data if kind is None else _shard_reader()(data))


def _folder_of(policy: str | None, folder: Path) -> Path:
    policies = policy_folders(folder)
    if policy in policies:
        return policies[policy]
    if policies:
        name, path = next(iter(policies.items()))
        raise ConfigError(
            f"{folder} has a dataset for each of the policies {list(policies)}. Name one, as in "
            f"open_dataset(path, policy={name!r}), or its folder, such as {path}."
        )
    if policy is not None and datasets_in(folder):
        raise ConfigError(f"{folder} has only one dataset. Leave `policy` out.")
    return folder


def _shard_reader() -> Any:
    from plugrl_async.datasets.shard_reader import ShardReader

    return ShardReader


with suppress(ImportError):
    from minari.dataset._storages import _registry

    _registry["shards"] = _shard_reader
