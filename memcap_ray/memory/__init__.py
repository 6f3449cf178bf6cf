"""The memory bank: keys, mixing, evidence, and the bank on disk."""
