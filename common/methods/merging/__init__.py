"""Merging classifiers into one student."""
