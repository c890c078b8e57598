"""Starts a launch, owns its deadline and records how it ended."""
