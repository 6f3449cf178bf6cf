"""XE and SCST, with no dependence on Ray."""
