"""Remote hosts as a source of results.

When a host is lost, each of its envs is `cut`. A cut env answers its next action with a restart
marker if it had an episode open, and the one after that with a reset once the host is back.
"""

import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode
from loguru import logger

from plugrl_async._base.limits import check_fits
from plugrl_async._base.spaces import Tree
from plugrl_async.errors import (
    CallTimeout,
    ConfigError,
    InvalidAction,
    NotReady,
    ProtocolError,
    ServerError,
    WorkerDied,
)
from plugrl_async.protocol import codec
from plugrl_async.protocol.spaces import rebuild
from plugrl_async.remote import states, wire
from plugrl_async.remote.links import Links
from plugrl_async.remote.results import ResultReader
from plugrl_async.vector.shared.env_state import EnvState, Kind, Refusal
from plugrl_async.vector.shared.rows import Rows
from plugrl_async.vector.source import (
    ActionColumns,
    Fault,
    FaultKind,
    PerEnv,
    ResetOptions,
    Source,
    fresh_seed,
)
from plugrl_async.vector.table import Table
from plugrl_async.vector.waiting import TICK, Quorum


@dataclass
class Host:
    url: str
    first: int
    count: int
    outbox: Any  # None while it is away
    lost_at: float = 0.0
    losses: int = 0
    dismissed: bool = False  # it has agreed to shut down

    @property
    def span(self) -> slice:
        return slice(self.first, self.first + self.count)

    def own(self, ids: np.ndarray) -> np.ndarray:
        return (ids >= self.first) & (ids < self.first + self.count)


class RemoteSource(Source):
    def __init__(
        self, links: Links, count: int, connect_timeout: float, rejoin_timeout: float | None
    ) -> None:
        """Without `rejoin_timeout`, losing a host is an error."""
        super().__init__(links.wake_up)
        self._links, self._rejoin_timeout = links, rejoin_timeout
        self.may_go_offline = rejoin_timeout is not None
        self._replies: dict[int, Any] = {}
        self._numbers = itertools.count()
        try:
            self._lay_out(self._greetings(count, connect_timeout))
        except BaseException as error:
            links.close(1.0)
            if isinstance(error, wire.MALFORMED) and not isinstance(error, ConfigError):
                raise ProtocolError(f"A host's hello is malformed: {error!r}") from None
            raise

    def _greetings(self, count: int, timeout: float) -> list[dict[str, Any]]:
        links, deadline = self._links, time.monotonic() + timeout
        hellos: dict[int, dict[str, Any]] = {}
        while len(hellos) < count:
            if time.monotonic() > deadline:
                host = min(set(range(count)) - hellos.keys())
                raise ServerError(
                    f"Host {host} did not answer within {timeout:g} s ({links.excuses[host]}). "
                    "Start `plugrl-async serve-envs` there, or raise connect_timeout."
                )
            links.wake_up.wait(TICK)
            while links.inbox:
                host, message = links.inbox.popleft()
                if isinstance(message, Exception):
                    raise message
                if message["type"] == "error":
                    raise wire.error_from(message, message["url"], 0)
                if message["type"] == "hello":
                    hellos[host] = message
                else:
                    hellos.pop(host, None)
        return [hellos[host] for host in range(count)]

    def _lay_out(self, hellos: list[dict[str, Any]]) -> None:
        first = hellos[0]
        tree, self.actions = (
            Tree(rebuild(first[key])) for key in ("observation_space", "action_space")
        )
        self.mode, self.render_mode = AutoresetMode(first["autoreset_mode"]), first["render_mode"]
        self.metadata = wire.from_data(first["metadata"])
        self.hosts, block_starts, size = [], [], 0
        for hello in hellos:
            self._check_hello(hello, tree)
            count = hello["num_envs"]
            self.hosts.append(Host(hello["url"], size, count, hello["outbox"]))
            block_starts.append(size + _block_starts_of(hello))
            size += count
        blocks = any(hello["heads"] is not None for hello in hellos)
        rows = Rows(tree, [np.zeros(*field) for field in Rows.fields(tree, size)])
        self.table = Table(tree, rows, self.mode, np.concatenate(block_starts) if blocks else None)
        self.table.set_tasks([task for hello in hellos for task in _tasks_of(hello)])
        self._offline, self._cut, self._open = np.zeros((3, size), bool)
        self.table.offline = self._offline
        self._results = ResultReader(self.table)
        for hello in hellos:
            self._allow_frames(hello)
        self._checked: Any = None  # the message whose rows are being filed
        self._seeds: list[int | None] = [None] * size
        self._resets: dict[int, tuple[int | None, Any]] = {}  # that `reset` asked for, undelivered

    def _allow_frames(self, hello: dict[str, Any]) -> None:
        """A message has at most an observation and a final one for each env."""
        hello["unpacker"].limit = 2 * hello["num_envs"] * self._results.frame_bytes

    def _check_hello(self, hello: dict[str, Any], tree: Tree, count: int | None = None) -> None:
        if hello["version"] != wire.VERSION:
            raise ConfigError(
                f"{hello['url']} speaks version {hello['version']}, not {wire.VERSION}."
            )
        for what, theirs, ours in (
            ("observation space", rebuild(hello["observation_space"]), tree.space),
            ("action space", rebuild(hello["action_space"]), self.actions.space),
            ("autoreset mode", hello["autoreset_mode"], self.mode.value),
            ("env count", hello["num_envs"], count or hello["num_envs"]),
        ):
            if theirs != ours:
                raise ConfigError(f"{hello['url']} has the {what} {theirs}, but {ours} is needed.")

    def _check_blocks(self, hello: dict[str, Any], host: Host) -> None:
        block_starts = (
            self.table.everyone if self.table.block_starts is None else self.table.block_starts
        )
        if not np.array_equal(_block_starts_of(hello) + host.first, block_starts[host.span]):
            raise ConfigError(
                f"{hello['url']} has come back with other batched envs than it had. Start it with "
                "the same factories."
            )

    def _check_actions(self, columns: ActionColumns, horizon: int) -> None:
        wire.check_action_values(self.actions, columns)
        if horizon > wire.MAX_CHUNK:
            raise InvalidAction(f"A chunk has at most {wire.MAX_CHUNK} steps.")

    def owes_reset(self, ids: np.ndarray) -> np.ndarray:
        return self._cut[ids]

    def check_options(self, options: ResetOptions) -> None:
        def refuse(value: Any) -> None:
            raise ConfigError(
                f"The options hold a {type(value).__name__}, which cannot be sent to remote envs. "
                "Use numbers, text, arrays, lists and dicts."
            )

        codec.encode({"options": wire.to_data(options, refuse)})

    def check_states(self, by_env: dict[int, EnvState]) -> None:
        for state in {*by_env.values()}:
            states.pack(state)

    def _post_steps(
        self,
        mask: np.ndarray,
        ids: np.ndarray,
        columns: ActionColumns,
        horizon: int,
        leave: int | None,
    ) -> None:
        cut = self._cut[ids]
        for host in self.hosts:
            if len(mine := np.flatnonzero(host.own(ids) & ~cut)):
                actions = [wire.to_data(c[:, mine] if horizon else c[mine]) for c in columns]
                request = {"type": "step", "ids": ids[mine] - host.first, "actions": actions}
                request |= {"horizon": horizon, "tolerance": leave}
                self._links.send(host.outbox, request, ticket=self.ticket)
        if cut.any():
            with self._fatal():
                self._answer_cut(ids[cut])

    def _post_resets(self, mask: np.ndarray, seeds: Sequence[int | None], options: Any) -> None:
        """An env that is waiting for its host gets this reset in place of the one it was owed."""
        ids = np.flatnonzero(mask)
        self._open[ids] = False
        each = PerEnv.of(options, self.table.size)
        for i in ids.tolist():
            self._resets[i] = (seeds[i], each[i])
            self._seeds[i] = self._seeds[i] if seeds[i] is None else seeds[i]
        self._send_resets(ids, self.ticket)

    def _send_resets(self, ids: np.ndarray, ticket: int = 0) -> None:
        for host in self.hosts:
            requests: dict[int, tuple[Any, dict[int, int | None]]] = {}  # one for each `options`
            for i in ids[host.own(ids)].tolist() if host.outbox is not None else ():
                seed, options = self._resets.get(i) or (
                    fresh_seed(self._seeds[i], host.losses),
                    None,
                )
                requests.setdefault(id(options), (options, {}))[1][i - host.first] = seed
                self._cut[i] = False
            if messages := [_reset_request(*request) for request in requests.values()]:
                self._links.send(host.outbox, *messages, ticket=ticket)

    def _answer_cut(self, ids: np.ndarray) -> None:
        """These envs are running, and their job cannot be done."""
        table, rows, lost = self.table, self.table.rows, self._open[ids]
        for i in ids[lost].tolist():
            table.repeat_last(i, as_final=False)
            table.repeat_last(i, as_final=True)
            rows.truncated[i] = rows.restarted[i] = True
            rows.reward[i] = rows.steps[i] = rows.seconds[i] = rows.schema[i] = 0
        self._finish(ids[lost])
        self._open[ids] = False
        self._send_resets(ids[~lost])

    def _finish(self, ids: np.ndarray) -> None:
        rows = self.table.rows
        # The hosts' clocks differ, so these are no times. They only keep the order of arrival.
        rows.finished_at[ids] = rows.finished_at.max() + 1 + np.arange(len(ids))
        rows.done[ids] = True

    def _running(self, host: Host) -> np.ndarray:
        ids = self.table.everyone[host.span]
        return ids[self.table.pending[ids] & ~self.table.rows.done[ids]]

    def _expect(self, among: np.ndarray | None, short: int) -> bool:
        return not self._links.inbox

    def _absorb(self) -> None:
        inbox = self._links.inbox
        try:
            while inbox:
                index, message = inbox[0]
                if isinstance(message, Exception):
                    raise message
                try:
                    if message["type"] == "rows":
                        self._read_rows(self.hosts[index], message)
                        # The message is removed only now. If Ctrl-C lands while it is read, it is
                        # read again.
                        inbox.popleft()
                    else:
                        with self._fatal():
                            self._read(self.hosts[index], inbox.popleft()[1])
                except wire.MALFORMED as error:
                    said = isinstance(error, (ConfigError, InvalidAction))
                    if said and message.get("type") != "rows":
                        raise
                    raise ProtocolError(
                        f"{self.hosts[index].url} sent a malformed message: {error!r}"
                    ) from None
            for host in self.hosts:
                if host.outbox is None and time.monotonic() - host.lost_at > (
                    self._rejoin_timeout or 0
                ):
                    raise self._died(host, f"did not rejoin within {self._rejoin_timeout:g} s")
        except Exception as error:
            self.failure = error
            raise
        self.table.tracker.look()

    def _read_rows(self, host: Host, message: dict[str, Any]) -> None:
        table, rows = self.table, self.table.rows
        ids = wire.check_ids(message["ids"], host.count) + host.first
        if message is not self._checked:
            if not (table.pending & ~rows.done)[ids].all():
                raise ValueError("it has results that were not asked for")
            if not np.logical_or(self._open[ids], message["flags"][2]).all():
                raise ValueError("it has a step where a reset was due")
        self._checked = message
        self._results.read(message, ids, host.first)
        self._finish(ids)
        self._open[ids] = ~(rows.terminated | rows.truncated)[ids] | table.same_step
        for i in ids.tolist() if self._resets else ():
            self._resets.pop(i, None)

    def _read(self, host: Host, message: dict[str, Any]) -> None:
        match message["type"]:
            case "hello":
                self._check_hello(message, self.table.tree, host.count)
                self._check_blocks(message, host)
                self._allow_frames(message)
                host.outbox, host.url = message["outbox"], message["url"]
                self._offline[host.span] = False
                logger.info(f"{host.url} has rejoined.")
                self._send_resets(self._running(host))
            case "lost" if host.outbox is not None and not host.dismissed:
                self._lose(host, message["why"])
            case "error" if message.get("request") is None:
                if host.outbox is not None:  # else it is busy with another client: keep trying
                    raise wire.error_from(message, host.url, host.first)
            case "error":
                self._replies[message["request"]] = wire.error_from(message, host.url, host.first)
            case "reply":
                self._replies[message["request"]] = message
                host.dismissed = not message.keys() & {"png", "answers"}

    def _lose(self, host: Host, why: str) -> None:
        error = self._died(host, f"was lost ({why})")
        if self._rejoin_timeout is None:
            raise error
        logger.warning(f"{error} They are offline until it rejoins.")
        self.on_fault(Fault(FaultKind.OFFLINE, error.env_ids, str(error)))
        host.outbox, host.lost_at, host.losses = None, time.monotonic(), host.losses + 1
        self._offline[host.span] = self._cut[host.span] = True
        self._answer_cut(self._running(host))

    @staticmethod
    def _died(host: Host, what: str) -> WorkerDied:
        ids = tuple(range(host.first, host.first + host.count))
        return WorkerDied(f"The host {host.url} of envs {ids[0]} to {ids[-1]} {what}.", ids)

    def ask(self, host: Host, request: dict[str, Any], timeout: float | None) -> dict[str, Any]:
        if host.outbox is None:
            raise NotReady(f"{host.url} is offline.")
        number, losses = next(self._numbers), host.losses
        self._replies.clear()
        self._links.send(host.outbox, {**request, "request": number})
        answered = Quorum(leave=None, also=lambda: number in self._replies or host.losses > losses)
        if not self.ready(answered, timeout):
            raise CallTimeout(f"{host.url} did not answer {request['type']} in {timeout} s.")
        reply = self._replies.pop(number, self._died(host, "was lost"))
        if isinstance(reply, Exception):
            raise reply
        return reply

    def call(self, verb: str, name: str, args: Any, kwargs: Any, ids: Sequence[int]) -> list[Any]:
        if verb not in ("save", "kind"):
            raise ConfigError("A host does not let clients use its envs' attributes or methods.")
        self.check_open(name).settle(self.table.mask_of(list(ids)))
        wanted, answers = np.array(ids, np.intp), dict[int, Any]()
        for host in self.hosts:
            own = wanted[host.own(wanted)]
            if verb == "save" and self._cut[own].any():
                raise NotReady(f"The envs of {host.url} lost their episodes. Step them first.")
            for start in range(0, len(own), states.PER_MESSAGE):
                some = own[start : start + states.PER_MESSAGE]
                answers |= self._ask_about(host, verb, some)
        return [answers[i] for i in ids]

    def _ask_about(self, host: Host, verb: str, ids: np.ndarray) -> dict[int, Any]:
        reply = self.ask(host, {"type": verb, "ids": ids - host.first}, None)
        try:
            found = dict(zip(ids.tolist(), map(states.unpack, reply["answers"]), strict=True))
            if not {*map(type, found.values())} <= {Refusal, EnvState if verb == "save" else Kind}:
                raise TypeError("it has answers of another kind")
        except wire.MALFORMED as error:
            raise ProtocolError(f"{host.url} sent a malformed message: {error!r}") from None
        return found

    def _close(self, timeout: float | None) -> None:
        self._links.close(3.0 if timeout is None else timeout)


def _reset_request(options: Any, seeds: dict[int, int | None]) -> dict[str, Any]:
    """`seeds` is by the host's own env ids."""
    ids = np.array([*seeds])
    if type(options) is EnvState:
        return {"type": "restore", "ids": ids, "state": states.pack(options)}
    given = {"seeds": wire.to_data([*seeds.values()]), "options": wire.to_data(options)}
    return {"type": "reset", "ids": ids, **given}


def _tasks_of(hello: dict[str, Any]) -> list[str | None]:
    if (tasks := hello.get("tasks")) is None:
        return [None] * hello["num_envs"]
    if type(tasks) is not list or [*map(type, tasks)] != [str] * hello["num_envs"]:
        raise ValueError("tasks must have a text for each env")
    return tasks


def _block_starts_of(hello: dict[str, Any]) -> np.ndarray:
    """For each of a host's envs, the first env of its block."""
    if type(count := hello["num_envs"]) is not int or count < 1:
        raise ValueError(f"it has {count!r:.20} envs")
    check_fits(count)
    ids, block_starts = np.arange(count), hello["heads"]
    if block_starts is None:
        return ids
    starts = np.maximum.accumulate(ids * (ids == block_starts))
    if not np.array_equal(block_starts, starts):
        raise ValueError("its blocks are not runs of its envs")
    return starts
