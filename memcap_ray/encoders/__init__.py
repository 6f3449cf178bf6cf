"""Pixels to region vectors, boxes and phrases, and the store that keeps them."""
