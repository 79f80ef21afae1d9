"""What is wrong with a model, by file and line."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

from dpagent.common.errors import BadInput

MAX_ERRORS = 1000


class Problem(NamedTuple):
    file: str
    line: int
    message: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.message}"


class ModelError(BadInput):
    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = list(problems)
        super().__init__("\n".join(map(str, self.problems)))


def refusal(file: str, line: int, message: str) -> ModelError:
    return ModelError([Problem(file, line, message)])


class Place(Protocol):
    file: str
    line: int


class Problems:
    """Collects findings, so that one run lists them all."""

    def __init__(self) -> None:
        self._errors: list[Problem] = []
        self.warnings: list[Problem] = []

    @property
    def has_errors(self) -> bool:
        return bool(self._errors)

    def error(self, place: Place, message: str) -> None:
        self._errors.append(Problem(place.file, place.line, message))
        if len(self._errors) >= MAX_ERRORS:
            last = Problem(place.file, place.line, f"stopped after {MAX_ERRORS} errors")
            raise ModelError([*sorted(set(self._errors)), last])

    def warn(self, place: Place, message: str) -> None:
        self.warnings.append(Problem(place.file, place.line, f"warning: {message}"))

    def raise_if_any(self) -> None:
        if self._errors:
            raise ModelError(sorted(set(self._errors)))
