"""Name a run folder, and make sure that only one job writes to it."""

import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from plugrl_async.errors import ConfigError, StorageError

SERVER_CONFIG, SERVER_TIMELINE = "server_config.json", "server_timeline.jsonl"
AGENT_VALUES = "agent.jsonl"


def check_run_name(name: str | None, resume: bool = False) -> None:
    if resume and name is None:
        raise ConfigError("--resume needs --exp-name NAME, in the first attempt too.")
    if name is not None and (name in ("", ".", "..") or any(c in name for c in "/\\\0")):
        raise ConfigError(
            f"--exp-name {name!r} must be a folder's name. Use --runs-dir for a path."
        )


def new_run_name(kind: str) -> str:
    return f"{kind}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}"


def timeline_pause(seconds_so_far: float) -> float:
    """A timeline gets a line each second at first, and each minute in the end."""
    return min(60.0, max(1.0, seconds_so_far / 300))


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"{folder} cannot be written: {error}. Pass another --runs-dir or --exp-name."
        ) from None


def claim(
    stack: ExitStack, folder: Path, resumes: bool, holds_a_run: Callable[[Path], bool]
) -> None:
    """Make the folder, and hold it until `stack` closes."""
    with writing(folder):
        (folder / "logs").mkdir(parents=True, exist_ok=True)
        _lock(stack, folder, resumes)
        if not resumes and holds_a_run(folder):
            raise ConfigError(
                f"{folder} holds another run, whose record would be replaced. Choose another "
                "--exp-name, or delete that folder. Collecting or serving goes on with --resume."
            )


def _lock(stack: ExitStack, folder: Path, resumes: bool) -> None:
    """Two jobs in one folder would replace each other's counts."""
    from filelock import FileLock, Timeout  # not at the top, for the sake of `--help`

    # The processes of an attempt that was just killed may hold the lock for a moment longer.
    lock = FileLock(folder / "logs" / ".lock", timeout=3 if resumes else 0, thread_local=False)
    try:
        stack.enter_context(lock)
    except Timeout:
        raise StorageError(
            f"The run in {folder} is still going. End it first, or choose another --exp-name."
        ) from None
    except (OSError, NotImplementedError):  # a file system without locks
        pass
