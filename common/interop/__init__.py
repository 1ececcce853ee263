"""Reads and writes the model files of other frameworks without importing those frameworks."""
