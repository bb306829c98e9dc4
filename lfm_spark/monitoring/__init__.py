"""The quality gate: checks on the input, the model and the lists. They take values and raise; they write nothing."""
