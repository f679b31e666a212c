"""The ways in: IPython, the command, pytest and the Python API. They only translate."""
