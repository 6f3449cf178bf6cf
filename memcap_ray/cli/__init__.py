"""The `memcap` command."""
