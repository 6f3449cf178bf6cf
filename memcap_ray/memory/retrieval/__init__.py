"""Finding a query's neighbours in a bank: in this process, on a device, or over shard actors."""
