"""The decoder interface, the models that implement it, and a model's folder."""
