"""The driver that repeats the code, or counts the iterations of a loop, and collects garbage between runs."""
