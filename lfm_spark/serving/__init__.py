"""Answering single requests from a model in memory."""
