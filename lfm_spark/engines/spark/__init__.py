"""The distributed engine. Only this package and the Python API import PySpark."""
