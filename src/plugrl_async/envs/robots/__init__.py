"""The families of robot benchmarks: D4RL, robomimic and LIBERO."""
