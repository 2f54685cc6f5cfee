"""Using a finished run: predictions, submissions and exports. Needs no DeepSpeed."""
