"""Safe ways to ask CPython about frames, classes, the collector and the time."""
