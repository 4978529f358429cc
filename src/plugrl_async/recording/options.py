"""The `--recorder.*` options."""

from dataclasses import dataclass

from plugrl_async._base.loading import require
from plugrl_async.errors import ConfigError


@dataclass(kw_only=True)
class RecorderOptions:
    episode_freq: int = 0
    """Sample each Nth finished episode. 0 samples none."""
    thread0_only: bool = True
    """Only process 0 samples."""
    record_video: bool = False
    """Save an mp4 of each sampled episode of env 0."""
    video_fps: int = 30
    """Frames per second of those videos."""
    record_full_rollout: bool = False
    """Save one grid video of all envs. Needs --recorder.record-video and an episode-freq of 1."""
    record_obs_stats: bool = True
    """Save statistics of a sample's first and last observation."""
    record_episode_metrics: bool = True
    """Save a line of metrics per sample."""
    metric_window: int = 100
    """Episodes in the running means."""

    def check(self) -> None:
        if self.episode_freq < 0 or self.video_fps < 1 or self.metric_window < 1:
            raise ConfigError(
                "--recorder.episode-freq must be 0 or more, and --recorder.video-fps and "
                "--recorder.metric-window 1 or more."
            )
        if self.record_full_rollout and not (self.record_video and self.episode_freq == 1):
            raise ConfigError(
                "--recorder.record-full-rollout needs --recorder.record-video and "
                "--recorder.episode-freq 1."
            )
        if self.record_video:
            if not self.episode_freq:
                raise ConfigError(
                    "--recorder.record-video needs a --recorder.episode-freq above 0."
                )
            require("video", "imageio_ffmpeg")
