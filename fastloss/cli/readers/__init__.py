"""Reads datasets, pair lists and tables. The entry points are in `formats`, `trials` and `sample_tables`."""
