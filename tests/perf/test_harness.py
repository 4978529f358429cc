"""The checks that watch over all other tests can fail."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.leaks import nothing_left


def test_an_orphan_is_seen():
    with pytest.raises(AssertionError, match="sleep"), nothing_left(0):
        subprocess.run("setsid sleep 100 & until pgrep -s $! -x sleep; do :; done", shell=True)


def test_a_descriptor_is_seen(stack):
    with pytest.raises(AssertionError, match="socket"), nothing_left(0):
        stack.enter_context(socket.socket())


@pytest.mark.parametrize(
    "skipping",
    ["pytest.importorskip('absent')", "@pytest.mark.skip\ndef test_it(): pass"],
    ids=["a module", "a test"],
)
def test_a_skip_can_be_made_to_fail(skipping):
    Path("test_it.py").write_text(f"import pytest\n{skipping}\ndef test_other(): pass\n")
    command = [sys.executable, "-m", "pytest", "-p", "tests.skips", "--fail-on-skip", "test_it.py"]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode and "may not be skipped" in ended.stdout
