"""Seeded, made-up inputs of realistic shape. Each module has `build(folder, scale)`."""
