"""How many of `run auto`'s captions could be published, on public data sets."""
