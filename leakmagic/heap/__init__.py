"""Turns the heap into a snapshot, and reads objects without running their code."""
