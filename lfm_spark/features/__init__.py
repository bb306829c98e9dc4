"""Ranking features, and the blend that sums them. `base` has the interface, and `registry` lists the features."""
