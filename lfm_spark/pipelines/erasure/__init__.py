"""`lfm erase`, which docs/erasure.md describes. `command.py` has its steps."""
