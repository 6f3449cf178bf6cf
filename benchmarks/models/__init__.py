"""Pretrained models and endpoints behind the memory: their scores, and their speed."""
