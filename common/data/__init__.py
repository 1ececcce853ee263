"""The input pipeline: file readers, label columns, splits, image transforms and batch loaders."""
