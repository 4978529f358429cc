"""What exists only so that the engine can stand in for Gymnasium's and SB3's vector envs."""
