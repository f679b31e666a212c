"""Decides from the numbers alone what grows."""
