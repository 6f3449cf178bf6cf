"""memcap on a cluster whose nodes share no files, with a real S3 server."""
