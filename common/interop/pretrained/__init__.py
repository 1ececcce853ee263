"""Loads DINOv2, ViT, SigLIP and ConvNeXt from transformers and timm repositories, without either library."""
