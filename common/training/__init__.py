"""The trainer, the training loop, checkpoints and the feature cache."""
