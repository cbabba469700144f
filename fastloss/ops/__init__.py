"""The tensor operations under the modules of `fastloss.nn`. They own no state."""
