"""What a run counts, shows and leaves in its folder: statistics, samples, metrics, the report."""
