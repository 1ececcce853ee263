"""The flags and presets of the original tools."""
