"""One reader per file format. `common.data.read` selects the reader."""
