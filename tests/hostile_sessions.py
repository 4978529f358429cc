"""Whole conversations with both servers, without sockets, and a way to damage them.

A session is a list of frames. Each function here raises unless the server handles it in good order.
"""

import asyncio
import json
from contextlib import suppress
from types import SimpleNamespace
from urllib.parse import quote

import msgpack
import numpy as np
from gymnasium import spaces
from websockets.datastructures import Headers
from websockets.exceptions import ConnectionClosed

from plugrl_async import AsyncVectorEnvWithSkipping
from plugrl_async.protocol import codec, messages
from plugrl_async.protocol.spaces import to_header
from plugrl_async.remote import wire
from plugrl_async.remote.host import EnvHost
from plugrl_async.server.agent_run import AgentRun
from plugrl_async.server.agent_service import AgentService
from plugrl_async.server.connection import Connection
from plugrl_async.server.options import ServerOptions
from plugrl_async.server.service import Service
from plugrl_async.server.stats import ServerStats
from plugrl_async.server.user_code import Ending, UserThread
from plugrl_async.vector.waiting import Quorum
from tests import hostile
from tests.agents import Keeper
from tests.toys import Counter

NESTED = spaces.Tuple([spaces.Discrete(3), spaces.Dict(x=spaces.Box(-1, 1, (2,)))])
SEEN = spaces.Dict(
    a=spaces.Box(0, 255, (2, 2, 1), np.uint8), s=spaces.Box(0, 1, (3,)), t=spaces.Text(5)
)
SPACE_HEADERS = (
    *(messages.ACTION_SPACE_HEADER, messages.OBSERVATION_HEADER),
    *("PlugRL-Policy-Observations", "PlugRL-Policy-Actions"),
)


class Scripted:
    """Stands in for a client's connection."""

    remote_address, close_code = ("127.0.0.1",), None
    transport = SimpleNamespace(is_closing=lambda: True)
    protocol = None

    def __init__(self, frames, headers=(), between=lambda: asyncio.sleep(0)):
        self.frames, self.sent, self._between = [*frames], [], between
        self.request = SimpleNamespace(headers=Headers(headers))
        self._closed = asyncio.Event()

    async def recv(self):
        await self._between()
        if self._closed.is_set() or not self.frames:
            self._closed.set()
            raise ConnectionClosed(None, None)
        return self.frames.pop(0)

    async def __aiter__(self):
        while True:
            yield await self.recv()

    async def send(self, frame):
        self.sent.append(frame)

    async def close(self, *_):
        self._closed.set()

    async def wait_closed(self):
        await self._closed.wait()


def collector_sessions():
    """The first frame has the spaces that the headers state, and the policy of a game."""

    def stated(*given, **more):
        return codec.encode({"spaces": [json.loads("".join(to_header(x))) for x in given], **more})

    both, one = np.ones(2, bool), np.arange(2) == 0
    infos = {"mask": np.ones((2, 3), bool), "_mask": one, "goal": {"at": np.ones(2)}}
    info = {"steps": np.ones(2, int), "restarted": one, "episode": {"r": np.ones(2), "mask": both}}
    reusing = hostile.infer(reuse=~one, data=hostile.observation(1), env_info=infos)
    talks = [
        [hostile.infer(env_info=infos), hostile.feedback(info=info) | {"env_info": infos}, reusing],
        [
            hostile.infer(),
            hostile.feedback(info=infos, terminated=one),
            reusing,
            hostile.feedback(),
        ],
        [
            hostile.infer(mask=one),
            hostile.feedback(()),
            hostile.infer((2,)),
            hostile.feedback((0,)),
        ],
        [hostile.packed_infer(), hostile.feedback(()), hostile.packed_infer()],
    ]
    block_starts = stated(), stated(spaces.Discrete(3)), stated(NESTED, SEEN)
    sessions = [[head, *map(codec.encode, talk)] for head in block_starts for talk in talks]

    masks = {"action_mask": np.ones((2, 3), np.int8), "_action_mask": both}
    turn = hostile.infer(agents=np.array(["a_0", "a_1"]), env_info=masks)
    game = [turn, hostile.feedback(info=info) | {"env_info": masks}, reusing, hostile.feedback()]
    for others in (3, 4):  # the policies' spaces are equal, and then not
        actions = spaces.Dict(a=spaces.Discrete(3), b=spaces.Discrete(others))
        head = stated(actions["a"], SEEN, spaces.Dict(a=SEEN, b=SEEN), actions, policy="a")
        sessions.append([head, *map(codec.encode, game)])
    return sessions


async def talk_to_policy_server(frames, with_agent):
    """Twice, as the second client meets what the first has fixed. Returns the frames sent back."""

    def answer(request, rows):
        space = agent.action_space if with_agent else request.action_space
        if space is None:
            space = agent.action_spaces[request.policy]
        return zeros(space, rows)

    def zeros(space, rows):
        if isinstance(space, spaces.Dict):
            return {key: zeros(part, rows) for key, part in space.items()}
        if isinstance(space, spaces.Tuple):
            return tuple(zeros(part, rows) for part in space)
        return np.zeros((rows, *space.shape))

    headers = []
    with suppress(Exception):
        head = msgpack.unpackb(frames[0])
        headers = [*zip(SPACE_HEADERS, map(json.dumps, head["spaces"]))]
        headers.append(("PlugRL-Policy", quote(head["policy"])))
    options = ServerOptions(discrete_actions=3, max_message_mb=1, epsilon=0.1)
    agent = Keeper(lambda x: (answer(x, len(x)), {"id": x.env_ids}), info_keys=["mask", "goal"])
    agent.max_wait, agent.max_batch = 0, 64
    shared = np.random.default_rng(0), UserThread("act"), Ending("It"), ServerStats(bool)
    run = AgentRun(options, "fuzzed", shared[-1], None)
    agents = AgentService(agent, options, run, *shared) if with_agent else None
    code = (None, None) if with_agent else (lambda x: answer(x, len(x.mask)), bool)
    service = Service(options, "fuzzed", *code, agents, *shared)
    clients = Scripted(frames[1:], headers), Scripted(frames[:0:-1], headers[:1])

    async def hang_up_at_the_end():
        await service.ending.event.wait()
        for client in clients:
            await client.close()

    tasks = [*map(asyncio.create_task, [hang_up_at_the_end(), *([agents.run()] if agents else [])])]
    for number, client in enumerate(clients):
        await Connection(service, client, number).run()
    service.ending.event.set()
    await asyncio.gather(*tasks)
    if agents:
        await agents.finish()
    service.thread.close()
    if service.ending.failure:
        raise service.ending.failure
    for frame in clients[0].sent + clients[1].sent:
        assert isinstance(frame, bytes) or " raised " not in frame[:20], frame
    return clients[0].sent


class Hosted(Counter):
    action_space = NESTED

    def __init__(self):
        super().__init__(render_mode="rgb_array")

    def step(self, action):
        return super().step(action[0])


def env_host():
    envs = AsyncVectorEnvWithSkipping([Hosted] * 2, backend="inline", autoreset_mode="SameStep")
    return envs, EnvHost(envs, None)


def driver_sessions():
    ids, hello = np.arange(2), {"type": "hello", "version": 1, "client": "x"}
    options = {"a": [1, (2.0, None)], "b": np.ones(2), "c": 2**70}
    reset = {"type": "reset", "ids": ids, "seeds": wire.to_data([0, None])}
    reset["options"] = wire.to_data(options)
    step = {"type": "step", "ids": ids, "horizon": 0, "tolerance": None}
    chunk = step | {"horizon": 4, "tolerance": 1, "actions": [np.ones((4, 2)), np.ones((4, 2, 2))]}
    step["actions"] = [ids, np.zeros((2, 2), np.float32)]
    render = {"type": "render", "ids": ids[:1], "request": 1}
    talks = [
        [hello, reset, step, render, {"type": "shutdown"}],
        [hello | {"features": ["packed-frames", wire.REFUSALS]}, reset, chunk, step],
    ]
    return [[*map(codec.encode, talk)] for talk in talks]


async def talk_to_env_host(frames, envs, host):
    """Returns the frames sent back."""

    async def results_are_sent():
        await envs.source.ready_async(Quorum())
        for _ in range(4):
            await asyncio.sleep(0)

    await host._handle(client := Scripted(frames, between=results_are_sent))
    envs.source.absorb()  # which raises if the host has failed
    assert not host.stop.is_set()
    return client.sent


_VALUES = [None, True, 0, 1, -1, 2, 3, 2**31, 2**64 - 1, -(2**63), 0.5, np.inf, np.nan, "", "a"]
_VALUES += [b"", [], {}, [0], [[]], *spaces.__all__, "int", "dict", "graph", "ndarray", "bool"]
_DTYPES = "?", "u1", ">i4", "i8", "u8", "f2", "f8", "U1", "S2"


def damaged(frames, rng):
    """With one value replaced, dropped or added, or one frame repeated or left out."""

    def walk(node):
        for key in [*node] if isinstance(node, dict) else range(len(node)):
            places.append((node, key))
            if isinstance(node[key], (dict, list)) and b"__ndarray__" not in node[key]:
                walk(node[key])

    def array(like):
        known = isinstance(like, dict) and isinstance(like.get(b"shape"), list)
        shape = (
            [min(n, 9) for n in like[b"shape"][:4] if type(n) is int and n >= 0] if known else []
        )
        if rng.random() < 0.5:
            shape = shape[: rng.randrange(3)] + [rng.randrange(4)] * rng.randrange(3)
        values = np.resize(rng.choices([0, 1, 1, 2, -1, 2**40, np.nan], k=3), shape)
        with np.errstate(all="ignore"):
            return msgpack.unpackb(codec.encode({"": values.astype(rng.choice(_DTYPES))}))[""]

    session, places = [], []
    for frame in frames:
        with suppress(Exception):
            session.append(msgpack.unpackb(frame, ext_hook=lambda *_: None))
    walk(session)
    node, key = rng.choice(places or [([0], 0)])
    other, its_key = rng.choice(places or [([0], 0)])
    copy, move = msgpack.unpackb(msgpack.packb(other[its_key])), rng.randrange(6)
    if move == 0:
        del node[key]
    elif move == 1 and isinstance(node, list):
        node.insert(key, copy)
    elif move == 1:
        node[str(its_key)] = copy
    else:
        node[key] = (copy, rng.choice(_VALUES), array(node[key]), array(node[key]))[move - 2]
    return [*map(msgpack.packb, session)]
