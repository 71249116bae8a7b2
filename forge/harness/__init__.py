"""A run: everything that is the same for every algorithm. `run` is the place to start reading."""
