"""The jobs that the commands run: the stages of `run`, the studies and the demo."""
