"""`lfm serve`: one process handles HTTP, and worker processes rank. It needs the `serve` extra."""
