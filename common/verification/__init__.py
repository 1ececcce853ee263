"""Verifies that a model's outputs agree across backends and with MXNet on the legacy files."""
