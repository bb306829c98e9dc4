"""File system access: input sources, output tables, locks and the commit protocol."""
