"""Save a collector's envs as it stops, so that the next attempt can go on in mid-episode.

Each collector writes one file. The next attempt may split its envs differently, so a file's name
says which envs it has. Whatever cannot go on begins a new episode, and the log says why.
"""

import pickle
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import lz4.frame
import numpy as np
from loguru import logger

from plugrl_async.errors import ConfigError, EnvError, PlugRLAsyncError
from plugrl_async.recording.files import publish
from plugrl_async.runner.messages import Attempt, Place, open_episodes_folder
from plugrl_async.transitions import infos as batching
from plugrl_async.transitions.infos import Infos
from plugrl_async.transitions.steps import Progress, Restored
from plugrl_async.vector.engine import AsyncVectorEnvWithSkipping
from plugrl_async.vector.shared.env_state import EnvState, Refusal
from plugrl_async.vector.snapshots import misfit

_MOST_BYTES = 1 << 30  # of one collector's states
_SECONDS = 20.0  # that saving may hold a stop up
_NOT_SAVED = "the last attempt has not saved them"


class _Saved(NamedTuple):
    state: EnvState
    in_dataset: tuple[Any, ...]  # the fields of its `Unfinished`, if it has one


class OpenEpisodeFiles:
    def __init__(self, place: Place, attempt: Attempt) -> None:
        self._place, self._attempt = place, attempt
        self._states: list[EnvState | Refusal] = []  # by env

    def start(
        self, envs: AsyncVectorEnvWithSkipping, reset: Callable[[], Infos], dataset: Any
    ) -> tuple[Infos, Restored]:
        """Reset the envs, and then restore those whose episodes can go on.

        Args:
            reset: Resets them all, and returns their infos.
            dataset: The `DatasetTap`, if there is one.

        Returns:
            The infos that the envs show now, and how far the episodes have come that go on.
        """
        if self._attempt.goes_on_from is None or self._place.life:
            return reset(), {}
        found = self._read(self._attempt.goes_on_from, envs.num_envs)
        saved = {i: x for i, x in enumerate(found) if isinstance(x, _Saved)}
        reasons = [x for x in found if isinstance(x, str)]
        for env_id, why in _misfits(envs, saved).items():
            del saved[env_id]
            reasons.append(why)
        expect = dataset.expect if dataset else lambda unfinished: None
        expect({env_id: x.in_dataset for env_id, x in saved.items()})
        infos = reset()
        try:
            infos = _set_states(envs, saved, infos) if saved else infos
        except EnvError as error:
            envs.source.check_open("reset")  # which raises if the engine cannot go on
            reasons += [f"restoring them has failed. {error}"] * len(saved)
            expect(saved := {})
            infos = reset()
        if saved:
            logger.info(f"{len(saved):,} envs go on with their episodes.")
        for why, count in Counter(reasons).most_common(3):
            logger.info(f"{count:,} envs begin new episodes, because {why.rstrip('.')}.")
        return infos, {env_id: x.state.progress for env_id, x in saved.items()}

    def save(self, envs: AsyncVectorEnvWithSkipping) -> None:
        """Take the envs' states. `write` comes later."""
        try:
            answers, missing = _states_of(envs), "they were in a step when the last attempt ended"
        except PlugRLAsyncError as error:
            answers, missing = {}, f"saving them has failed. {error}"
        self._states = [answers.get(i, Refusal(missing)) for i in range(envs.num_envs)]

    def write(self, dataset: Any) -> None:
        """Once the dataset is closed, so that it knows where it has stored the open episodes."""
        if not self._states:
            return
        content = [
            _to_plain(state, dataset.unfinished.get(i) if dataset else ())
            for i, state in enumerate(self._states)
        ]
        first, folder = self._place.first_env, self._folder_of(self._attempt.number)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            draft = folder / f".{first}.draft"
            draft.write_bytes(lz4.frame.compress(pickle.dumps(content, 4), content_checksum=True))
            publish(draft, folder / f"envs_{first}_{first + len(content)}.bin")
        except OSError as error:
            logger.warning(f"--resume will begin new episodes, as saving the envs failed: {error}.")

    def _folder_of(self, attempt: int) -> Path:
        return open_episodes_folder(self._place.folder, attempt) / f"proc_{self._place.rank:03d}"

    def _read(self, attempt: int, count: int) -> list[_Saved | str]:
        """For each of our envs, what was saved of it or why nothing was."""
        ours = range(self._place.first_env, self._place.first_env + count)
        found: dict[int, _Saved | str] = {}
        for path in self._folder_of(attempt).glob("envs_[0-9]*_[0-9]*.bin"):
            try:
                theirs = range(*map(int, path.stem.split("_")[1:]))
                if theirs.start < ours.stop and ours.start < theirs.stop:
                    content = pickle.loads(lz4.frame.decompress(path.read_bytes()))
                    found |= dict(zip(theirs, map(_from_plain, content), strict=True))
            except (OSError, RuntimeError, ValueError, TypeError):
                found = dict.fromkeys(ours, f"{path} is damaged") | found
        return [found.get(i, _NOT_SAVED) for i in ours]


def _to_plain(state: EnvState | Refusal, in_dataset: tuple[Any, ...] | None) -> Any:
    """The files hold none of our classes, so that a later release can tell why they do not fit."""
    if isinstance(state, Refusal):
        return state.why
    if in_dataset is None:
        return "the dataset has not kept the start of their last ones"
    return state.kind, state.data, state.has_ended, (*state.progress,), (*in_dataset,)


def _from_plain(saved: Any) -> _Saved | str:
    if isinstance(saved, str):
        return saved
    kind, data, has_ended, progress, in_dataset = saved
    return _Saved(EnvState(kind, data, has_ended, Progress(*progress)), in_dataset)


def _states_of(envs: AsyncVectorEnvWithSkipping) -> dict[int, EnvState | Refusal]:
    """Of the envs whose last results are recorded, and whose workers no straggler holds up."""
    pool = envs.source.check_open("get_state")
    processes = pool.helpers()
    busy = {processes[i] for i in np.flatnonzero(pool.table.pending)}
    ids = [i for i, process in enumerate(processes) if process not in busy]
    answers: dict[int, Any] = {}
    for some in (ids[:1], ids[1:]):
        if not pool.ready(pool.post_call("save", "get_state", (), {}, some), _SECONDS):
            raise ConfigError(f"It took more than {_SECONDS:g} s.")
        answers |= zip(some, pool.answers())
        if any(
            type(x) is EnvState and len(x.data) * len(ids) > _MOST_BYTES for x in answers.values()
        ):
            raise ConfigError(f"Their states take more than {_MOST_BYTES >> 20:,} MB.")
    return {
        i: Refusal(f"they cannot be saved: {x.why}") if type(x) is Refusal else x
        for i, x in answers.items()
    }


def _misfits(envs: AsyncVectorEnvWithSkipping, saved: dict[int, _Saved]) -> dict[int, str]:
    kinds = envs.source.call("kind", "set_state", (), {}, [*saved])
    found = {i: misfit(x.state, kind) for (i, x), kind in zip(saved.items(), kinds)}
    return {i: f"their states do not fit: {why}" for i, why in found.items() if why}


def _set_states(envs: AsyncVectorEnvWithSkipping, saved: dict[int, _Saved], infos: Infos) -> Infos:
    envs.source.forgive_resets()  # or a state that fails to load would end every later attempt
    ids = np.array([*saved])
    restored = envs.set_state([x.state for x in saved.values()], ids)[1]
    others = np.setdiff1d(np.arange(envs.num_envs), ids)
    return batching.join(envs.num_envs, [(ids, restored), (others, batching.select(infos, others))])
