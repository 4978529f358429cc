"""Scale fields of a MuJoCo model anew for each episode."""

from typing import Any

import gymnasium
import mujoco
import numpy as np

from plugrl_async.envs.mujoco.ranges import OF_THE_WORLD, Ranges
from plugrl_async.envs.snapshots.generators import generator_in, generator_state
from plugrl_async.envs.snapshots.stack import describe_arguments
from plugrl_async.errors import ConfigError

Values = dict[str, Any]  # by field


def scale_generator(seed: int | None) -> np.random.Generator:
    """It is apart from the env's own, so an episode starts as it would without randomizing."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(1,)))


def owner_of(model: Any, field: str) -> Any:
    return model.opt if field in OF_THE_WORLD else model


class Randomizer:
    """Draws the values of all scaled fields at once, as one flat array."""

    def __init__(self, model: Any, ranges: Ranges) -> None:
        nominal = {field: np.array(getattr(owner_of(model, field), field)) for field in ranges}
        self._places: dict[str, tuple[slice, tuple[int, ...]]] = {}
        bounds: list[tuple[float, float]] = []  # of each factor
        factor_of: list[int] = []  # each value
        for field, values in nominal.items():
            if not values.any():
                raise ConfigError(
                    f"{field} is zero throughout this model, so scaling it would change nothing. "
                    "Leave it out of --env.randomize."
                )
            self._places[field] = slice(len(factor_of), len(factor_of) + values.size), values.shape
            # One for each body, joint or geom, which keeps an inertia's moments in proportion.
            factors = 1 if field in OF_THE_WORLD else len(values)
            factor_of += [len(bounds) + k * factors // values.size for k in range(values.size)]
            bounds += [ranges[field]] * factors
        self._nominal = np.concatenate([values.ravel() for values in nominal.values()])
        self._least, greatest = np.array(bounds).T
        self._width, self._factor_of = greatest - self._least, np.array(factor_of)
        self.size = len(factor_of)

    def draw(self, generator: np.random.Generator) -> np.ndarray:
        factors = self._least + self._width * generator.random(len(self._width))
        return self._nominal * factors[self._factor_of]

    def by_field(self, drawn: np.ndarray) -> Values:
        """Views of one draw, or of a batch with a row for each."""
        lead = drawn.shape[:-1]
        return {
            field: drawn[..., place].reshape(lead + shape)[()]
            for field, (place, shape) in self._places.items()
        }


def set_values(model: Any, data: Any, values: Values) -> None:
    """This leaves `data` in no useful state."""
    for field, value in values.items():
        setattr(owner_of(model, field), field, value)
    mujoco.mj_setConst(model, data)


class Randomized(gymnasium.Wrapper[Any, Any, Any, Any]):
    """For an env that has a model of its own. Every info has the episode's values."""

    def __init__(self, env: gymnasium.Env[Any, Any], ranges: Ranges) -> None:
        super().__init__(env)
        self._model: Any = getattr(env.unwrapped, "model", None)
        self._data = getattr(env.unwrapped, "data", None)
        if not isinstance(self._model, mujoco.MjModel):
            raise ConfigError(f"--env.randomize needs an env with a MuJoCo model, not {env}.")
        self._ranges, self._randomizer = ranges, Randomizer(self._model, ranges)
        self.scale_generator = scale_generator(None)
        self._values: Values = {}

    def use_values(self, values: Values) -> None:
        self._values = values
        set_values(self._model, self._data, values)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self.scale_generator = scale_generator(seed)
        self.use_values(self._randomizer.by_field(self._randomizer.draw(self.scale_generator)))
        obs, info = self.env.reset(seed=seed, options=options)
        return obs, self._with_values(info)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, terminated, truncated, self._with_values(info)

    def snapshot_kind(self) -> str:
        return f"Randomized {describe_arguments(dict(self._ranges))}"

    def get_snapshot(self) -> Any:
        """The model is saved with the env."""
        return self._values, generator_state(self.scale_generator)

    def set_snapshot(self, snapshot: Any) -> None:
        self._values = snapshot[0]
        self.scale_generator = generator_in(snapshot[1], self.scale_generator)

    def _with_values(self, info: dict[str, Any]) -> dict[str, Any]:
        return info | {field: value.copy() for field, value in self._values.items()}
