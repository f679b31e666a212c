"""Keeps the tests' instruments from being taken for the code under test."""


def as_library_code(function):
    """Give `function` a file name that leakmagic takes for a library's, so that no line of it is traced or blamed."""
    function.__code__ = function.__code__.replace(co_filename=f"<frozen {function.__module__}>")
    return function
