"""The epoch loop, its targets, checkpoints and metrics."""
