"""Argument parsing and process set-up for the commands."""
