"""The recognition trainer that `fastloss train` runs."""
