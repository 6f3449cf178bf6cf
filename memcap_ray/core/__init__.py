"""Errors, configuration, manifests and atomic storage."""
