"""The jobs that run on Ray Data and Ray Train."""
