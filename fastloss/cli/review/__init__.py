"""Reports of a label audit, for people to review."""
