"""The tuned path for Gymnasium's MuJoCo tasks. Their family is in `envs/gym.py`."""
