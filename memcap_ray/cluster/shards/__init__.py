"""A bank's shards as Ray actors."""
