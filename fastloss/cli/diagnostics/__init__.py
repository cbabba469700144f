"""The parity checks and timings that `fastloss check` runs. The benchmarks use them too."""
