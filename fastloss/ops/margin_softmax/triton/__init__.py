"""The Triton backend. backend.py and kernels.py are its entry points, and are imported on first use."""
