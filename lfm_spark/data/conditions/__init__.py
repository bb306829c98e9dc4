"""`input.where` without Spark: the subset of Spark SQL that Arrow evaluates with the same result.

Every function here raises `SparkRequiredError` for a condition outside that subset. The subset has only forms whose
result is the same with and without ANSI mode, which Spark 4 enables and Spark 3.5 does not.
"""
