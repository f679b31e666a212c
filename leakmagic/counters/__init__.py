"""Allocators and resources of the process, one file for each source."""
