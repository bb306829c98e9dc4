"""The Python API: adapters between the caller's arguments and tables and the rest of the package."""
