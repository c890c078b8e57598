"""Expands a config into launches, and decides which of them are still to be made."""
