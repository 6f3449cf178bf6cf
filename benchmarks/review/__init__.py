"""The review loop: whether it pays, how quickly a table goes in, and how the page copes with a long queue."""
