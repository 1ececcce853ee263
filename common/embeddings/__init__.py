"""Algorithms on feature vectors that the methods share."""
