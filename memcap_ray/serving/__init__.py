"""The HTTP server and its page: one process (`embedded`), or a Ray Serve application (`app` and `launch`)."""
