"""Draws a report. Nothing here touches the heap that was measured."""
