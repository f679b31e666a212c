"""The part of the panel that walks the live heap, one level at a time."""
