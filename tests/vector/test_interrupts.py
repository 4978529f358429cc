"""Ctrl-C may land anywhere in a call. A reset then goes on."""

import inspect
import itertools
import sys
from functools import partial

import numpy as np
import pytest

from plugrl_async.errors import NotReady
from tests.toys import Counter


class Wordy(Counter):
    """Its text needs a pickle, so that its results take the other road to the parent."""

    def step(self, action):
        *result, info = super().step(action)
        return *result, {**info, "text": str(action)}


def interrupted(call, at):
    """Raise KeyboardInterrupt at the `at`th place in `call` where Python runs signal handlers:
    as a function begins, and after one returns. False if there are fewer.
    """
    left = itertools.count(at, -1)

    def profile(frame, event, _):
        ours = "plugrl_async" in frame.f_code.co_filename
        generator = frame.f_code.co_flags & inspect.CO_GENERATOR  # one may be run by a finalizer
        if ours and not generator and event != "c_call" and not next(left):
            raise KeyboardInterrupt  # which also ends the profiling

    sys.setprofile(profile)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


CALLS = {
    "step": lambda envs: envs.step(np.full(4, 7)),
    "send and recv": lambda envs: (envs.send(np.full(3, 7), np.array([3, 0, 1])), envs.recv(3)),
    "reset": lambda envs: envs.reset(seed=9),
    "call": lambda envs: envs.call("pid"),
}


@pytest.mark.parametrize(
    ("make", "call"),
    [*itertools.product(["process", "portable"], CALLS), ("remote", "step"), ("remote", "reset")],
    indirect=["make"],
)
def test_a_reset_goes_on_wherever_it_lands(make, call):
    envs = make([partial(Counter, 2), partial(Wordy, 1)] * 2, num_workers=2)
    first = envs.reset(seed=0)[0]
    for at in itertools.count():
        landed = interrupted(partial(CALLS[call], envs), at)
        assert (envs.reset(seed=0, timeout=30)[0] == first).all()
        obs, *_, infos = envs.step([1, 2, 3, 4], timeout=30)
        assert obs[:, 1:3].tolist() == [[1, 1], [1, 2], [1, 3], [1, 4]]
        assert infos["text"].tolist() == [None, "2", None, "4"]
        if not landed:
            break
    assert at > 50


@pytest.mark.parametrize("make", ["process", "portable"], indirect=True)
def test_a_step_after_it_never_answers_the_interrupted_actions(make):
    envs = make([partial(Counter, 99)] * 4, num_workers=2)
    outcomes = set()
    for at in itertools.count():
        envs.reset()
        if not interrupted(partial(CALLS["step"], envs), at):
            break
        try:
            assert (envs.step(np.arange(4), timeout=30)[0][:, 2] == np.arange(4)).all()
            outcomes.add("went on")
        except NotReady as error:
            assert "reset()" in str(error)
            outcomes.add("refused")
    assert outcomes == {"went on", "refused"}
