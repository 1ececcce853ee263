"""MXNet's checkpoint files, translated to a graph without MXNet."""
