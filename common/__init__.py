"""Framework-independent code: datasets, networks, objectives and the training loop."""
