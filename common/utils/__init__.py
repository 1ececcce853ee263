"""Errors, files, arrays and console output. Nothing here depends on models or datasets."""
