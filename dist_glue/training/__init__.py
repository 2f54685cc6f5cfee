"""From a job's settings to finished runs: the sweep, its experiments, the trainer and its callbacks."""
