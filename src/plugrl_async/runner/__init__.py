"""Everything around a job: options, processes, signals, the run folder and the display."""
