"""A network's inputs: packed tokens, or the frozen backbone's features, with their extraction and their cache."""
