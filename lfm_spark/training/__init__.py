"""DSGD and L-BFGS, and the sampling of negatives in Spark SQL."""
