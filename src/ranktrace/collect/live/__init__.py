"""Capturing from a job that ranktrace did not launch."""
