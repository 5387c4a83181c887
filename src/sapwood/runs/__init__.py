"""The run folder: metrics, episodes and checkpoints."""
