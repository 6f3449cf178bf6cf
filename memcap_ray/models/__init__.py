"""The decoder seam and the models behind it."""
