"""What is wrong with a model, by file and line."""

from collections.abc import Collection, Iterable
from typing import NamedTuple, Protocol

from dpagent.common.errors import BadInput
from dpagent.common.text import suggestion

MAX_ERRORS = 1000
# Comparing two ids costs as much as reading a line, so a reading compares only so many to find typing errors.
_MOST_COMPARISONS = 200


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
        # The ids of the groups that list something twice. That is no fault, but hinders rereading.
        self.repetitive: set[str] = set()
        self._comparisons = 0
        self._hints: dict[tuple[str, int], str] = {}

    @property
    def has_errors(self) -> bool:
        return bool(self._errors)

    def error(self, place: Place, message: str) -> None:
        self._errors.append(Problem(place.file, place.line, message))
        if len(self._errors) >= MAX_ERRORS:
            last = Problem(place.file, place.line, f"stopped after {MAX_ERRORS} errors")
            raise ModelError([*sorted(set(self._errors)), last])

    def hint(self, unknown: str, known: Collection[str]) -> str:
        """What to do about an id that names nothing."""
        if (key := (unknown, id(known))) not in self._hints:
            candidates = known if self._comparisons < _MOST_COMPARISONS else ()
            self._comparisons += len(known)
            self._hints[key] = suggestion(unknown, candidates, "define it first")
        return self._hints[key]

    def warn(self, place: Place, message: str) -> None:
        self.warnings.append(Problem(place.file, place.line, f"warning: {message}"))

    def raise_if_any(self) -> None:
        if self._errors:
            raise ModelError(sorted(set(self._errors)))
