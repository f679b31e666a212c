"""The highest point of a run: what is alive there, and what would lower it."""
