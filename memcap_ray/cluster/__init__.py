"""Everything that runs on Ray, apart from serving."""
