"""Tables that pyarrow can read inside the tasks of either engine: local files, and tables in memory."""
