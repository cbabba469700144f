"""The demonstration of RepFace: `python -m examples.recognition`."""
