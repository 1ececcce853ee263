"""Learning from unlabelled data."""
