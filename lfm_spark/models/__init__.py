"""Hyperparameters, losses, factors and model metadata."""
