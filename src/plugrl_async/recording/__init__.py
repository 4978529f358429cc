"""What a run leaves on disk or shows: datasets, samples, metrics and the report."""
