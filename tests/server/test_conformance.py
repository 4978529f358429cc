"""What PlugRL's specification asks of a server, for a client that knows only that."""

import numpy as np
import pytest

from tests.agents import Keeper
from tests.plain_client import PlainClient, observation
from tests.plain_server import pack

RESYNC = 1001, "plugrl-server-resync"


@pytest.fixture(params=["random", "policy", "agent"])
def join(request, policy_server, stack):
    code = {
        "random": {},
        "policy": {"policy": lambda asked: np.zeros((len(asked.mask), 2)), "hook": bool},
        "agent": {"agent": Keeper(lambda asked: np.zeros((len(asked), 2)), info_keys=["steps"])},
    }
    url = policy_server(**code[request.param], action_dim=2, action_horizon=3)
    return lambda: stack.enter_context(PlainClient(url))


def test_ragged_exchanges_a_large_frame_and_no_rows(join):
    client, other = join(), join()
    assert (client.metadata["action_horizon"], client.metadata["action_dim"]) == (3, 2)
    assert client.infer([0, 1, 2]).shape == (3, 3, 2) and other.infer([0]).shape == (3, 1, 2)
    client.feedback([0], done=[0], info={"episode": {"r": np.ones(1), "mean_success_rate": 0.5}})
    client.infer([0])
    client.feedback([1, 2], info={"steps": np.full((2, 3), 0.5), "restarted": "no", "episode": 4})
    client.infer([2, 1])
    client.feedback([0, 2, 1], done=[2])
    client.infer([0, 1, 2], observation([0, 1, 2], more=np.zeros((3, 512, 512, 3), np.uint8)))
    client.feedback([], obs=observation([], more=np.zeros(0)))
    client.infer([5])
    client.feedback([0, 1, 2, 5], done=[1])
    client.infer([0, 1], reuse=[True, False])
    client.feedback([0, 1])
    client.infer([1, 0], reuse=[True, True])


@pytest.mark.parametrize(
    "misstep",
    [
        lambda client: client.ask([2]),
        lambda client: client.feedback([0, 1], info={"task": "pick"}),
        lambda client: client.feedback([0, 1], info={"t": np.ones(3)}),
        lambda client: (
            client.feedback([0, 1]) or client.socket.send(pack({"message_type": "infer"}))
        ),
        lambda client: client.feedback([0, 1], done=[0]) or client.ask([0], reuse=[True]),
        lambda client: client.feedback([0, 1]) or client.ask([2], reuse=[True]),
    ],
)
def test_a_broken_rule_gets_a_resync(join, misstep):
    (client := join()).infer([0, 1])
    misstep(client)
    assert client.last_words() == RESYNC
    (fresh := join()).ask([0], reuse=[True])
    assert fresh.last_words() == RESYNC and len(join().infer([0]))
