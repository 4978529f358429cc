"""Download LIBERO's scene assets once, and tell a partial download from a whole one.

Left to itself, the `libero` package downloads in every worker at once, and takes a download for
whole as soon as four of its folders exist.
"""

import json
from contextlib import suppress
from pathlib import Path

from filelock import FileLock
from loguru import logger

from plugrl_async.errors import ConfigError

REPOSITORY = "lerobot/libero-assets"
_SIZES = ".plugrl-async-sizes.json"  # of every file, written before any of them


def assets_folder() -> Path:
    """Where the package looks, unless it has assets of its own."""
    return Path.home() / ".cache" / "libero" / "assets"


def fetch_assets(package: Path, verify: bool) -> None:
    """With `verify`, also check a download that something else has made."""
    folder = assets_folder()
    if (package / "assets").exists() or _missing(folder) == []:
        return
    foreign = _missing(folder) is None and _looks_whole(folder)
    if foreign and not verify:
        return
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if _missing(folder) != []:  # else another process has just finished
                _download(folder)
    except Exception as error:
        if not (foreign and _missing(folder) is None):
            raise _incomplete(folder, f"{type(error).__name__}: {error}") from None
        logger.warning(f"LIBERO's assets in {folder} are used unchecked: {error}")


def _download(folder: Path) -> None:
    from huggingface_hub import HfApi, snapshot_download

    found = HfApi().dataset_info(REPOSITORY, files_metadata=True, timeout=20)
    sizes = {file.rfilename: file.size for file in found.siblings or ()}
    if not sizes or any(Path(name).is_absolute() or ".." in Path(name).parts for name in sizes):
        raise ValueError("the repository's list of files is not usable")
    (folder / f"{_SIZES}.new").write_text(json.dumps(sizes))
    (folder / f"{_SIZES}.new").replace(folder / _SIZES)
    if missing := _missing(folder):
        logger.info(f"Downloading {len(missing)} of LIBERO's asset files to {folder}.")
        for name in missing:
            (folder / name).unlink(missing_ok=True)
        snapshot_download(REPOSITORY, repo_type="dataset", revision=found.sha, local_dir=folder)
    if _missing(folder):
        raise OSError("the download ended early")


def _missing(folder: Path) -> list[str] | None:
    """The files that are absent or cut short. None if there is no list of them."""
    with suppress(OSError, ValueError):
        sizes = json.loads((folder / _SIZES).read_text())
        files = {name: folder / name for name in sizes}
        return [
            k for k, file in files.items() if not file.is_file() or file.stat().st_size != sizes[k]
        ]
    return None


def _looks_whole(folder: Path) -> bool:
    return (folder / "scenes").is_dir() and not any(folder.rglob("*.incomplete"))


def _incomplete(folder: Path, why: str) -> ConfigError:
    missing = _missing(folder)
    state = f"lack {len(missing)} files, such as {missing[0]}" if missing else "are missing"
    return ConfigError(
        f"LIBERO's scene assets in {folder} {state}, and {REPOSITORY} could not be fetched from "
        f"Hugging Face ({why}). Run once with network access, which keeps what is there, or copy "
        "that folder from a machine that has it."
    )
