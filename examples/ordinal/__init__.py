"""An ordinal trainer: `python -m examples.ordinal --help`."""
