"""Annotation readers, image loading, the dataset store and the built-in scenes."""
