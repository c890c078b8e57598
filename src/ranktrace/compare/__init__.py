"""Launches held against each other: within a campaign, and between two results."""
