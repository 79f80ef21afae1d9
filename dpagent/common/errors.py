"""Errors whose message is written for the operator."""


class Failure(Exception):
    """An action failed."""

    exit_status = 1


class BadInput(Failure):
    """The usage, the configuration or the model is wrong."""

    exit_status = 2


def explain(error: BaseException) -> str:
    """One line on what went wrong, with no errno or class name where words exist."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return " ".join(str(error).split()) or type(error).__name__
