"""The policy server's settings."""

from dataclasses import dataclass
from pathlib import Path

from plugrl_async._base.flags import check_above
from plugrl_async._base.loading import require
from plugrl_async.policies.options import PolicyOptions
from plugrl_async.recording.run_folder import check_run_name


@dataclass(kw_only=True)
class ServerOptions(PolicyOptions):
    """Serve a policy over the PlugRL protocol."""

    host: str = "127.0.0.1"
    """The address to listen on."""
    port: int = 8000
    """0 picks a free one."""
    action_dim: int | None = None
    """For clients that do not state their action space: random floats of this size."""
    discrete_actions: int | None = None
    """For clients that do not state their action space: random ints below this."""
    seed: int | None = None
    """Seed of the random policy, of noise, and of a saved model's sampling."""
    feedback_timeout: float = 60.0
    """Seconds from an action to its feedback before the client is closed."""
    ping_timeout: float = 300.0
    """Seconds without an answer to a ping before a client counts as frozen."""
    max_message_mb: float = 256.0
    """A larger message closes its client with code 1009 (MiB)."""
    tls_cert: Path | None = None
    """PEM certificate chain, to serve wss://."""
    tls_key: Path | None = None
    """Its private key, unless the certificate file holds it."""
    require_key: bool = False
    """Serve only clients that send the key in PLUGRL_API_KEY. Beyond loopback that is the rule."""
    no_key: bool = False
    """Let anyone who can reach the port use the policy and feed its learner."""
    max_connections: int = 1024
    """Further clients get HTTP 503, and ours keep trying."""
    metrics_port: int | None = None
    """Serve Prometheus metrics on this port. 0 picks a free one."""
    metrics_host: str = "127.0.0.1"
    """The address on which metrics are served."""
    evaluating: bool = False
    """Tell the agent that it is being scored. It then does not learn."""
    exp_name: str | None = None
    """The name of the agent's run folder, which no other run may have. Default: a new one."""
    runs_dir: Path = Path("runs")
    """Where run folders go."""
    resume: bool = False
    """Give the agent the run folder named by --exp-name, even if it has had it before."""
    tensorboard: bool = False
    """Write what the agent logs as TensorBoard events, into its run folder."""

    @property
    def learns(self) -> bool:
        return self.learn and not self.evaluating

    def check_server(self) -> None:
        self.check_policy()
        check_run_name(self.exp_name, self.resume)
        if self.tensorboard:
            require("tensorboard", "tensorboardX")
        limits = ("max_message_mb", "max_connections", "feedback_timeout", "ping_timeout")
        check_above(0, self, "", "action_dim", "discrete_actions", *limits)
