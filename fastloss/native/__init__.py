"""Builds, loads and calls the C++ and CUDA kernels in csrc."""
