"""Distilling one run, with all its heads, into another network."""
