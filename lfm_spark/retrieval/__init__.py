"""User encoding, scoring and top-k selection."""
