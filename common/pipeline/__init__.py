"""End-to-end runs, and the `Classifier` that predicts, evaluates and certifies."""
