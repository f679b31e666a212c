"""Executes a cell or a function, and decides how often."""
