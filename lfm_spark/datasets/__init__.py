"""Interaction logs on an engine, partitioned by user."""
