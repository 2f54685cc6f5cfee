"""What a run stores: its record, checkpoints, predictions, CSV summaries, TensorBoard events and memory peaks."""
