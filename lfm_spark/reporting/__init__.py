"""Results as terminal output and as HTML."""
