"""The tables `overhead`, `ranking` and `comparison`, put into words."""
