"""Execution engines: the interface, the embedded engine and the Spark engine."""
