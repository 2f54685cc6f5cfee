"""Settings and recipes. Nothing here imports torch, so that flags are validated quickly."""
