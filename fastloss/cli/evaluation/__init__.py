"""The metrics and plots that `fastloss evaluate` reports."""
