"""A coroutine turns a StopIteration into a RuntimeError, so the cell's must be carried out of ours."""


class CarriedError(RuntimeError):
    """Its cause is the cell's StopIteration."""


def as_raised(error: BaseException) -> BaseException:
    return error.__cause__ if type(error) is CarriedError and error.__cause__ is not None else error
