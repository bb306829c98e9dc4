"""Metrics, holdout splits and validation."""
