"""Classifiers on pooled features of the frozen backbone. They are fitted at once, outside the training loop."""
