"""The parts of a named step: where it is, and how each Python can be made to tell us when it starts."""
