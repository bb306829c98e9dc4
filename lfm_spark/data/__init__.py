"""In-memory representations of ids, timestamps and interactions, and the cleaning of input rows."""
