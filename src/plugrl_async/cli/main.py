"""The entry point."""

import sys
from collections.abc import Sequence

from plugrl_async import __version__
from plugrl_async._base.streams import open_missing_streams
from plugrl_async._base.system import keep_large_buffers
from plugrl_async.errors import ConfigError, PlugRLAsyncError

_USAGE = """\
Step many envs without waiting for the slowest, and stream them to a PlugRL server.

  plugrl-async FAMILY [options]             collect; with no server named, an embedded one runs
  plugrl-async eval FAMILY [options]        score a policy on seeded episodes
  plugrl-async bench FAMILY [options]       measure an env here, and recommend flags
  plugrl-async check FAMILY [options]       find out whether an env can share a worker
  plugrl-async run FILE [FAMILY] [options]  start your own Runner
  plugrl-async serve-policy [options]       serve a policy, or an agent that learns
  plugrl-async serve-envs FAMILY [options]  serve envs to a RemoteVectorEnv
  plugrl-async report RUN                   draw a run as one HTML page
  plugrl-async inspect DATASET              say what a dataset holds, and verify it
  plugrl-async convert DATASET NEW          copy a dataset into the other format

Families: {families}

Add --help after any of them for its options. --config FILE reads options from TOML or YAML.
For example: plugrl-async atari-v1 --num-envs 256 --skip 0.1"""


def main(argv: Sequence[str] | None = None) -> int:
    open_missing_streams()
    words = list(sys.argv[1:] if argv is None else argv)
    if words == ["--version"]:
        print(__version__)
        return 0
    if words in ([], ["-h"], ["--help"]):
        from plugrl_async.envs import family_names

        print(_USAGE.format(families=", ".join(family_names())))
        return 0
    try:
        _start(words)
    except PlugRLAsyncError as error:
        print(f"error: {error}", file=sys.stderr)
        _end_other_ranks()
        return 2 if isinstance(error, ConfigError) else 1
    except BrokenPipeError:
        return 141
    except KeyboardInterrupt:
        return 130
    except Exception:
        sys.excepthook(*sys.exc_info())  # type: ignore[arg-type]
        _end_other_ranks()
        return 1
    return 0


def _start(words: list[str]) -> None:
    from plugrl_async.cli.parse import parse
    from plugrl_async.runner.base import Runner

    command, family = parse(words)
    keep_large_buffers()
    if isinstance(command, Runner):
        command.check()
        from plugrl_async.runner.launcher.run import execute

        execute(command, family)
    else:
        from plugrl_async._base.logs import log_to_stderr

        log_to_stderr()
        command.start()


def _end_other_ranks() -> None:
    if "mpi4py.MPI" in sys.modules:
        from plugrl_async.runner.launcher.mpi import abort_if_joined

        abort_if_joined()
