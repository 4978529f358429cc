"""Fuzz what reads a peer's bytes: `python -m perf.fuzz TARGET -max_total_time=600`.

A target is one decoder (`messages`, `actions`, `spaces`, `frames`, `results`), or whole sessions
with an `agent`, a `policy` or an env `host`. Any outcome but a result or a refusal is a finding.
So are five seconds, or a gigabyte, of work.
"""

import asyncio
import random
import sys
import tempfile
from pathlib import Path

import atheris
from loguru import logger

with atheris.instrument_imports(include=["plugrl_async"]):
    from tests import hostile_sessions
    from tests.hostile_decoders import DECODERS

BETWEEN = b"\xc1\xc1frame\xc1\xc1"  # msgpack never uses this byte as a type


def target(name):
    """The sessions to start from, and what to do with one."""
    run = asyncio.new_event_loop().run_until_complete
    if name in DECODERS:
        return DECODERS[name][0](), DECODERS[name][1]
    if name == "host":
        host, talk = hostile_sessions.env_host(), hostile_sessions.talk_to_env_host
        return hostile_sessions.driver_sessions(), lambda frames: run(talk(frames, *host))
    with_agent, talk = (
        {"agent": True, "policy": False}[name],
        hostile_sessions.talk_to_policy_server,
    )
    return hostile_sessions.collector_sessions(), lambda frames: run(talk(frames, with_agent))


def mutate(data, max_size, seed):
    """By bytes, or as often by msgpack's values, which gets further."""
    if (rng := random.Random(seed)).random() < 0.4:
        return atheris.Mutate(data, max_size)
    return BETWEEN.join(hostile_sessions.damaged(data.split(BETWEEN), rng))[:max_size]


if __name__ == "__main__":
    logger.remove()
    sessions, play = target(sys.argv[1])
    with tempfile.TemporaryDirectory() as corpus:
        for number, frames in enumerate(sessions):
            (Path(corpus) / str(number)).write_bytes(BETWEEN.join(frames))
        limits = ["-timeout=5", "-rss_limit_mb=1024", "-malloc_limit_mb=128", "-max_len=16384"]
        words = [sys.argv[0], corpus, *limits, *sys.argv[2:]]
        atheris.Setup(words, lambda data: play(data.split(BETWEEN)), custom_mutator=mutate)
        atheris.Fuzz()
