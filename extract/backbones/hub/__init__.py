"""Backbones from transformers and timm, on the hub or in a folder."""
