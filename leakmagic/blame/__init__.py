"""Finds the line that stores an object, or that takes native memory, by tracing a run."""
