"""PySpark's worker daemon for a local session, importing the installed PySpark.

Spark puts pyspark.zip first on the path, and Python compiles a zip's sources again on every start.
"""

import runpy
import sys

if __name__ == "__main__":
    sys.path.sort(key=lambda entry: entry.endswith((".zip", ".jar")))
    runpy.run_module("pyspark.daemon", run_name="__main__")
