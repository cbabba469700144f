"""The heads, their margins and their running state, on top of `fastloss.ops`."""
