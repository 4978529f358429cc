"""Small env wrappers that the families share. They wrap anything with an env's methods."""

import secrets
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces


class Proxy:
    """Passes everything through. Unlike `gymnasium.Wrapper`, it does not need a `gymnasium.Env`."""

    def __init__(self, env: Any) -> None:
        self.env = env

    def __getattr__(self, name: str) -> Any:
        if name == "env":
            raise AttributeError(name)
        return getattr(self.env, name)


class AsGymnasium(gymnasium.Env, Proxy):
    """Makes a `Proxy` an env that Gymnasium's own wrappers accept."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.metadata = getattr(env, "metadata", self.metadata)
        self.render_mode = getattr(env, "render_mode", None)

    def reset(self, **kwargs: Any) -> Any:  # type: ignore[override]
        return self.env.reset(**{key: value for key, value in kwargs.items() if value is not None})

    def step(self, action: Any) -> Any:
        return self.env.step(action)

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        getattr(self.env, "close", bool)()

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(self.env, "get_wrapper_attr", self.__getattr__)(name)

    def has_wrapper_attr(self, name: str) -> bool:
        return getattr(self.env, "has_wrapper_attr", partial(hasattr, self.env))(name)

    def set_wrapper_attr(self, name: str, value: Any, **options: Any) -> Any:
        if hasattr(self.env, "set_wrapper_attr"):
            return self.env.set_wrapper_attr(name, value, **options)
        return super().set_wrapper_attr(name, value, **options)

    @property
    def unwrapped(self) -> Any:
        return getattr(self.env, "unwrapped", self.env)

    @property  # type: ignore[misc]
    def np_random(self) -> Any:  # type: ignore[override]
        return self.get_wrapper_attr("np_random")

    @property
    def np_random_seed(self) -> int:
        return self.get_wrapper_attr("np_random_seed")


class _Observing(Proxy):
    def observe(self, obs: Any) -> Any:
        raise NotImplementedError

    def reset(self, **kwargs: Any) -> tuple[Any, Any]:
        obs, info = self.env.reset(**kwargs)
        return self.observe(obs), info

    def step(self, action: Any) -> tuple[Any, ...]:
        obs, *rest = self.env.step(action)
        return self.observe(obs), *rest


class Float32(_Observing):
    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._box = isinstance(space := env.observation_space, spaces.Box)
        if self._box:
            bounds = space.low.astype(np.float32), space.high.astype(np.float32)
            self.observation_space = spaces.Box(*bounds, dtype=np.float32)

    def observe(self, obs: Any) -> Any:
        return obs.astype(np.float32) if self._box else obs


class WithFrame(_Observing):
    """Adds the rendered frame as the image `env`."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        # Only a frame tells its size. Seeded, because MuJoCo aims its camera at the first scene.
        env.reset(seed=0)
        image = spaces.Box(0, 255, np.shape(env.render()), np.uint8)
        env.reset(seed=secrets.randbits(30))
        self.observation_space = spaces.Dict(env=image, obs=env.observation_space)

    def observe(self, obs: Any) -> Any:
        return {"env": self.env.render(), "obs": obs}


class OwnContext(Proxy):
    """Makes a MuJoCo env's GL context current before it renders: its neighbours have their own."""

    def render(self) -> Any:
        viewer = getattr(getattr(self.env.unwrapped, "mujoco_renderer", None), "viewer", None)
        if viewer is not None:
            viewer.make_context_current()
        return self.env.render()


class StepLimit(Proxy):
    def __init__(self, env: Any, limit: int) -> None:
        super().__init__(env)
        self._limit, self._steps = limit, 0

    def reset(self, **kwargs: Any) -> Any:
        self._steps = 0
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> tuple[Any, ...]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        self._steps += 1
        if self._steps < self._limit:
            return obs, reward, terminated, truncated, info
        if hasattr(type(self.env), "info_at_step_limit"):
            info = {**info, **self.env.info_at_step_limit()}
        return obs, reward, terminated, True, info


class GoalFree(_Observing):
    """A goal env's flat state, as D4RL has it. AntMaze keeps its position apart; this joins it."""

    def __init__(self, env: Any, with_position: bool) -> None:
        super().__init__(env)
        self._keys = ["achieved_goal", "observation"] if with_position else ["observation"]
        size = sum(env.observation_space[key].shape[0] for key in self._keys)
        self.observation_space = spaces.Box(-np.inf, np.inf, (size,), np.float64)

    def observe(self, obs: Any) -> Any:
        return np.concatenate([obs[key] for key in self._keys])
