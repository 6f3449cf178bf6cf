"""The bank on disk: immutable segments, numbered manifests, and search over them. Needs no torch."""
