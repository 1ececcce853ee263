"""Training objectives: weighted loss terms, written once on top of each backend's native losses."""
