"""Turns the live heap into numbers, run by run."""
