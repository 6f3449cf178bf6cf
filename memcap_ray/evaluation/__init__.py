"""Scoring a split, controls, tuning the bank and the report."""
