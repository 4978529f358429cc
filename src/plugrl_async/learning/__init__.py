"""For learners: paired transitions, rollouts and Stable-Baselines3. It runs in the parent."""
