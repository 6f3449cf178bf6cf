"""Folders of photos: which files are photos, and the captions that they have beside them or inside them."""
