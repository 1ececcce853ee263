"""Every config value that is derived from the data, the device or the initial weights.

`general.resolve_defaults` resolves the learning rate and the length of training. It defers to `finetuning` for
transformers and ConvNeXt. `foundation` selects pretrained image models, and `series` covers sequences.
"""
