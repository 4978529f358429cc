"""The commands that are not runners."""

import dataclasses
import sys
from pathlib import Path
from typing import Annotated, Literal

import tyro

from plugrl_async._base.flags import check_above
from plugrl_async._base.loading import require
from plugrl_async.envs.family import refuse_games
from plugrl_async.errors import StorageError
from plugrl_async.runner.options import EnvOptions
from plugrl_async.server.options import ServerOptions


@dataclasses.dataclass(kw_only=True)
class ServePolicy(ServerOptions):
    """Serve an agent or a policy over the PlugRL protocol, until Ctrl-C."""

    no_key: tyro.conf.FlagCreatePairsOff[bool] = False  # without a --no-no-key

    def start(self) -> None:
        from plugrl_async._base.streams import forgive_streams
        from plugrl_async.server.server import PolicyServer

        forgive_streams()
        PolicyServer(self).run()


class ServeEnvs(EnvOptions):
    """Serve envs to a RemoteVectorEnv, until Ctrl-C."""

    host: str = "127.0.0.1"
    """The address to listen on. Beyond loopback it needs PLUGRL_ENV_TOKEN, or --allow-no-token."""
    port: int = 8100
    """0 picks a free one."""
    allow_no_token: bool = False
    """Let anyone who can reach the port drive the envs."""
    allow_shutdown: bool = False
    """Let a client end this server."""
    autoreset_mode: str = "NextStep"
    """NextStep, SameStep or Disabled."""
    render: bool = False
    """Build the envs so that a client can ask for a picture."""
    max_message_mb: float = 64.0
    """A larger request closes its client with code 1009 (MiB)."""
    tls_cert: Path | None = None
    """PEM certificate chain, to serve wss://."""
    tls_key: Path | None = None
    """Its private key, unless the certificate file holds it."""
    skip: float | Literal["auto"] = 0.5
    """Clients choose their own skip. Above 0, this lets envs pass a straggler in their worker."""

    def start(self) -> None:
        from plugrl_async.remote.host import serve_envs
        from plugrl_async.runner import factories

        self.check()
        refuse_games(self.env, "serve-envs")
        spots = [dataclasses.replace(spot, render=self.render) for spot in factories.spots(self)]
        own = {f.name for f in dataclasses.fields(EnvOptions)} | {"render"}
        serving = {k: v for k, v in vars(self).items() if k not in own}
        env_fns = [factories.factory(self, spot) for spot in spots]
        serve_envs(env_fns, **serving, **factories.engine_arguments(self))


class Bench(EnvOptions):
    """Measure an env on this machine, and recommend flags."""

    num_envs: int = 32
    """Envs in each trial."""
    seconds: float = 2.0
    """The least time for each setting. Slow resets and rare stalls make it longer."""
    max_seconds: float = 60.0
    """The longest that they may make one round."""
    inference_ms: float = 5.0
    """The server's time per batch, in the pipeline trials."""
    json: bool = False
    """Print the results on stdout as one line of JSON."""
    plot: Path | None = None
    """Draw the results into this image file."""

    def start(self) -> None:
        from plugrl_async.bench.command import bench
        from plugrl_async.bench.plan import Search

        check_above(0, self, "", "seconds", "max_seconds")
        self.check()
        self.env._expect_random_actions()
        bench(Search(self, self.seconds, self.max_seconds, self.inference_ms), self.json, self.plot)


class Check(EnvOptions):
    """Tell whether an env repeats itself, can share a worker and can change threads."""

    num_envs: int = 32
    """Envs of the run that the advice is for. The check itself runs two."""
    steps: int = 200
    """Random steps in each of the trials."""
    json: bool = False
    """Print the findings on stdout as one line of JSON."""

    def start(self) -> None:
        import json

        from plugrl_async.checking.trials import check_pair
        from plugrl_async.runner import factories

        check_above(0, self, "", "steps")
        self.check()
        self.env._expect_random_actions()
        spots = factories.spots(self)
        pair = [factories.factory(self, spot) for spot in (spots * 2)[:2]]
        report = check_pair(
            pair, self.steps, self.runner.seed or 0, factories.check_arguments(self)
        )
        flags = " ".join(
            f"--{name.replace('_', '-')} {value or 'off'}"
            for name, value in report.options(self.num_envs).items()
        )
        if self.json:
            print(json.dumps(dataclasses.asdict(report) | {"flags": flags}))
        else:
            advice = flags or "the default settings"
            print(f"{report.answers()}\nWith --num-envs {self.num_envs}, use {advice}.")


@dataclasses.dataclass
class Report:
    """Draw a run as one self-contained HTML page."""

    run: Annotated[Path, tyro.conf.Positional]
    """The run's folder."""
    output: Path | None = None
    """The page to write. Default: report.html in the run's folder."""
    open: bool = False
    """Show it in your browser."""

    def start(self) -> None:
        import webbrowser

        from plugrl_async.recording.report import write_report

        print(page := write_report(self.run, self.output))
        if self.open and not webbrowser.open(page.absolute().as_uri()):
            print("No browser was found. The page is one file, so copy it to one.", file=sys.stderr)


@dataclasses.dataclass
class Inspect:
    """Say what a dataset holds, and verify it. Exits with 1 if it is damaged."""

    dataset: Annotated[Path, tyro.conf.Positional]
    """Its folder, in either format."""
    verify: bool = True
    """Read every step."""
    json: bool = False
    """Print it as one line of JSON."""

    def start(self) -> None:
        import json

        from plugrl_async.datasets.inspection import describe_dataset, inspect_dataset
        from plugrl_async.recording.files import as_text, plain

        found = inspect_dataset(self.dataset, self.verify)
        print(json.dumps(plain(found)) if self.json else as_text(describe_dataset(found)))
        if found["problems"]:
            raise StorageError(f"{self.dataset} is damaged. {found['problems'][0]}")


@dataclasses.dataclass
class Convert:
    """Copy a dataset into the other format. The original stays as it is."""

    dataset: Annotated[Path, tyro.conf.Positional]
    """Its folder."""
    new: Annotated[Path, tyro.conf.Positional]
    """A folder that does not exist yet."""
    dataset_format: Literal["minari", "shards"] | None = None
    """Of the copy. Default: the other one."""

    def start(self) -> None:
        require("dataset", "minari", "pyarrow")
        from plugrl_async.datasets.convert import convert

        copy = convert(self.dataset, self.new, self.dataset_format)
        print(f"Copied {copy.total_episodes:,} episodes, {copy.total_steps:,} steps.")
