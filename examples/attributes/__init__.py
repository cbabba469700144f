"""An attribute trainer: `python -m examples.attributes --help`."""
