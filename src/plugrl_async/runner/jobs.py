"""Our own runners: collecting and evaluating over the wire."""

from copy import copy
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from plugrl_async._base import network
from plugrl_async._base.flags import check_above
from plugrl_async._base.loading import require
from plugrl_async.client.options import ClientOptions
from plugrl_async.envs.family import refuse_games
from plugrl_async.errors import ConfigError
from plugrl_async.policies.options import PolicyOptions
from plugrl_async.runner.base import Runner
from plugrl_async.runner.messages import Check
from plugrl_async.server.options import ServerOptions

if TYPE_CHECKING:
    from contextlib import ExitStack

    from plugrl_async.protocol.messages import ServerMetadata
    from plugrl_async.runner.collector.collector import Collector
    from plugrl_async.runner.collector.evaluation import Evaluation
    from plugrl_async.transitions.steps import Restored
    from plugrl_async.vector.engine import AsyncVectorEnvWithSkipping


class Collect(PolicyOptions, ClientOptions, Runner):
    """Step envs on a PlugRL server's actions. With no server named, an embedded one runs."""

    server_host: str | None = None
    """The server's host, or a whole ws:// or wss:// URL."""
    server_port: int | None = None
    """The server's port. Default: 8000."""
    resume: bool = False
    """Go on with the run named by --exp-name, if there is one. Limits count the whole run."""

    if TYPE_CHECKING:

        @property
        def _collector(self) -> Collector: ...

    @property
    def _embedded(self) -> bool:
        return self.server_host is None and self.server_port is None

    def check(self) -> None:
        super().check()
        self.check_client(self.num_envs)
        self.check_policy()
        if self.env._has_several_agents:
            self._check_for_games()
        if self._embedded:
            self.reconnect_on_server_stop = False  # no other run will come
            if self.is_sb3_model():
                self.env._suit_sb3_model()
            if (self.runner.replan_steps or 0) > self.action_horizon:
                raise ConfigError(
                    f"--runner.replan-steps {self.runner.replan_steps} exceeds --action-horizon "
                    f"{self.action_horizon}. Lower the first or raise the second."
                )
            return
        for option in fields(PolicyOptions):
            if getattr(self, option.name) != option.default:
                raise ConfigError(
                    f"--{option.name.replace('_', '-')} is for the embedded server, and another "
                    "is named. Pass it to `plugrl-async serve-policy`, or name no server."
                )
        host = self.server_host or "127.0.0.1"
        default_port = None if "://" in host else 8000
        self._url = network.url_for(
            host, default_port if self.server_port is None else self.server_port
        )

    def _check_for_games(self) -> None:
        if (self.runner.replan_steps or 1) > 1:
            raise ConfigError(
                "An agent of a game makes one move at a time. Leave --runner.replan-steps out."
            )
        if self.exact_episodes:
            raise ConfigError(
                "--exact-episodes is for envs with one agent. To store a fixed set of games, use "
                "`plugrl-async eval` with --dataset."
            )

    def _resumes(self) -> bool:
        return self.resume

    def _policy(self) -> dict[str, Any]:
        if self._embedded:
            return self.describe_policy()
        return {"name": "remote", "server": network.without_secrets(self._url).rstrip("/")}

    def _services(self, stack: "ExitStack", folder: Path) -> Check:
        if not self._embedded:
            return lambda: None
        from plugrl_async.server.embedded import EmbeddedServer

        given = {option.name: getattr(self, option.name) for option in fields(PolicyOptions)}
        # A collector that starts its own server must not get the same random actions as another.
        is_collectors_own = "_collector" in vars(self)
        seed = self.seed if is_collectors_own else self.runner.seed
        cores = self._collector.place.cores if is_collectors_own else None
        # Our own client is trusted with any size, and a frozen one is not the server's to end.
        options = ServerOptions(**given, seed=seed, max_message_mb=2**14)
        options.max_connections = max(options.max_connections, 2 * self.num_procs)
        options.tensorboard = self.tensorboard and bool(self.agent)
        options.evaluating = isinstance(self, Evaluate) and bool(self.agent)
        server = stack.enter_context(EmbeddedServer(options, cores=cores, run_dir=folder))
        self._url = server.url
        return server.check

    def _notes(self) -> list[str]:
        notes = super()._notes()
        if self._embedded and not (self.policy or self.agent):
            notes.insert(
                0,
                "The policy is random, from an embedded server. --server-host and --server-port "
                "name a real one.",
            )
        return notes

    def run(self) -> None:
        from plugrl_async.runner.collector.open_episodes import OpenEpisodeFiles

        collector = self._collector
        if self.env._has_several_agents:  # games cannot be saved, so an attempt begins new ones
            envs = collector.make_envs(streaming=True, autoreset_mode="SameStep")
            self._stream(envs, collector.reset(envs, self.seed), {}, None)
            return
        files = OpenEpisodeFiles(collector.place, self._attempt)
        collector.at_end(lambda: files.write(collector.dataset))
        envs = collector.make_envs(streaming=True, autoreset_mode="SameStep")
        reset = partial(collector.reset, envs, self.seed)
        infos, restored = files.start(envs, reset, collector.dataset)
        try:
            self._stream(envs, infos, restored, None)
        finally:
            files.save(envs)

    def _meet_server(self, metadata: "ServerMetadata") -> None:
        self._collector.in_lockstep = metadata.lockstep
        self._collector.has_random_policy = metadata.policy == "random"
        # The envs exist by now, so it is too late to suit them to the server's model.
        flags = metadata.has_sb3_model and not self._embedded and copy(self.env)._suit_sb3_model()
        if flags:
            raise ConfigError(
                f"The server has an SB3 model, which is usually trained with {flags}. Pass that, "
                "or the settings that it was trained with."
            )

    def _stream(
        self,
        envs: "AsyncVectorEnvWithSkipping",
        infos: dict[str, Any],
        restored: "Restored",
        evaluation: "Evaluation | None",
    ) -> None:
        from plugrl_async._base.system import run_loop
        from plugrl_async.client.pipeline import Pipeline
        from plugrl_async.client.policies import stream_policies
        from plugrl_async.client.run import LEARNER_SECONDS, Run, RunSettings

        collector = self._collector
        settings = RunSettings(
            text=collector.texts(),
            replan_steps=self.runner.replan_steps,
            wanted=None if evaluation is None else evaluation.wanted,
            restarts_in_lockstep=self.on_error == "restart",
            # The run waits for an embedded agent in any case.
            learner_seconds=None if self._embedded else LEARNER_SECONDS,
        )
        if (playing := collector.playing) is not None:
            runs = playing.runs(self, settings, evaluation and evaluation.wanted_rows)
            ending = collector.should_stop, self._meet_server
            collector.reason = run_loop(stream_policies(playing.games, runs, self._url, *ending))
            return
        run = Run(envs, infos, self, settings, collector.stats)
        run.reports.go_on_from(restored)
        pipeline = Pipeline(run, self._url, collector.should_stop, self._meet_server)
        collector.reason = run_loop(pipeline.run())


class Evaluate(Collect):
    """Score a policy, from a server or --policy, on a fixed set of seeded episodes."""

    on_error: Literal["auto", "restart", "raise"] = "raise"  # type: ignore[assignment]
    """A restart would change the episodes, so evaluation always raises."""
    render: Literal["none", "human", "gif"] = "none"
    """Show env 0 in a window, or save its episodes as GIFs in the run folder."""
    gif_fps: float = 30.0
    """Frames per second, in the window too."""

    def check(self) -> None:
        super().check()
        check_above(0, self, "", "gif_fps")
        if self.num_episodes is None:
            raise ConfigError("eval needs --num-episodes N.")
        if self.resume or self.exact_episodes:
            raise ConfigError(
                "eval plays a fixed set of episodes, without --resume or --exact-episodes."
            )
        self.learn = not self._embedded  # so that no checkpoint is overwritten
        if self._embedded and self.policy_mode == "auto" and self.model_file():
            self.policy_mode = "deterministic"
        if self.on_error == "restart":
            raise ConfigError("eval cannot restart envs: that would change which episodes count.")
        if self.render == "human":
            require("classic", "pygame")

    def _has_fixed_seeds(self) -> bool:
        return True

    def _notes(self) -> list[str]:
        return super()._notes()[:-1] if self.dataset is None else super()._notes()

    def run(self) -> None:
        collector = self._collector
        assert self.num_episodes is not None
        evaluation, envs = collector.start_evaluation(self.num_episodes, self.render, self.gif_fps)
        if envs is not None:
            collector.finished = lambda: not evaluation.wanted.any()
            self._stream(envs, collector.reset(envs, None), {}, evaluation)


class Custom(Runner):
    """Start the subclass of plugrl_async.Runner in FILE. Its own fields are options too."""

    eval: bool = False
    """Do not call run: evaluate the runner's `act` on --num-episodes episodes."""

    def check(self) -> None:
        super().check()
        refuse_games(self.env, "A Runner")

    def _has_fixed_seeds(self) -> bool:
        return self.eval

    def _main(self) -> Any:
        if self.eval:
            self.evaluate()
            return None
        return self.run()
