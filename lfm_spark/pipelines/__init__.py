"""The steps of each command, from input to published output."""
