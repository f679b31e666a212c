"""Starts each run of a check from the same model, so that repeating a cell does not train it on."""
