"""Fuzz everything that reads a peer's bytes: `python -m perf.fuzz -max_total_time=120`.

Any outcome but a result or a `ProtocolError` is a finding. So is a second, or 512 MB, of work.
"""

import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["plugrl_async"]):
    from plugrl_async.errors import ProtocolError
    from tests.hostile import read_everything, seed_frames


def one_input(data):
    with suppress(ProtocolError):
        read_everything(data)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        for number, frame in enumerate(seed_frames()):
            (Path(corpus) / str(number)).write_bytes(frame)
        limits = ["-timeout=1", "-rss_limit_mb=512", "-malloc_limit_mb=128", "-max_len=8192"]
        atheris.Setup([sys.argv[0], corpus, *limits, *sys.argv[1:]], one_input)
        atheris.Fuzz()
