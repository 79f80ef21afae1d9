"""What the agent offers to every extension, L2 or L3."""

import contextlib
import itertools
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from dpagent.common.errors import explain
from dpagent.common.state_file import StateFile, UnusableState
from dpagent.extensions.neutron import Neutron, NeutronConnection
from dpagent.extensions.runner import Call, Runner, Timer
from dpagent.extensions.view import View

STATUS, READY = "status", "ready"
STATE_FOLDER = "extensions"
_SECONDS_BETWEEN_SAVES = 5


@dataclass(frozen=True, slots=True)
class _Saved:
    state: Any


@dataclass(slots=True)
class Context:
    """What one extension's API objects are made of."""

    name: str
    runner: Runner
    conf: Any
    state_path: Path
    connection: NeutronConnection | None
    # The core replaces it at any time. The extension sees the new one from its next call.
    latest_view: View


class AgentApi:
    # The first number would change only with a break, and so never does.
    version: ClassVar[tuple[int, int]] = (1, 3)

    def __init__(self, context: Context) -> None:
        self.name = context.name
        self.conf = context.conf
        self.view = context.latest_view
        connection = context.connection
        self.neutron: Neutron | None = Neutron(self.name, connection, context.runner) if connection else None
        self._runner = context.runner
        self._state_file = StateFile(context.state_path / STATE_FOLDER / f"{context.name}.json", _Saved, 1)
        self._next_save: Timer | None = None
        self._timer_numbers = itertools.count()

    def call_later(self, seconds: float, function: Callable[[], object], *, repeat: bool = False) -> Timer:
        """Call `function` on the extension's thread. Any thread may ask."""
        if not 0 <= seconds < math.inf or (repeat and not seconds):
            raise ValueError(f"{seconds!r} is not a pause that a timer can keep")
        label = f"timer {getattr(function, '__name__', 'function')}"

        def unless_cancelled() -> None:
            # It may have been cancelled while it waited its turn, or its retry.
            if not timers or timers[0]._call:
                function()

        timers: list[Timer] = []
        call = Call(("timer", next(self._timer_numbers)), label, unless_cancelled)
        timers.append(self._runner.call_later(seconds, call, repeat=repeat))
        return timers[0]

    def set_status(self, key: str, line: str | None, *, is_problem: bool = False) -> None:
        """Show a line in `dpagent status`, or with None take it away."""
        self._runner.state((STATUS, str(key)), None if line is None else (str(line), is_problem))

    def set_ready(self, is_ready: bool) -> None:
        """Until the extension is first ready, what it had installed before this start stays."""
        self._runner.state((READY,), is_ready)

    def request_folder(self) -> Path:
        """A private folder of its own that outlives the process. Raises OSError."""
        folder = self._state_file.path.with_suffix(".d")
        for each in (folder.parent, folder):
            each.mkdir(mode=0o700, exist_ok=True)
        return folder

    def save_state(self, state: Any) -> None:
        """Keep JSON data for the next start. Raises OSError, shows it in the status, and tries again."""
        saved = _Saved(json.loads(json.dumps(state)))
        if self._next_save:
            self._next_save.cancel()
            self._next_save = None
            self.set_status("saved state", None)
        try:
            self._state_file.path.parent.mkdir(mode=0o700, exist_ok=True)
            self._state_file.save(saved)
        except OSError as error:
            self.set_status("saved state", f"its state can't be saved: {explain(error)}", is_problem=True)
            self._next_save = self.call_later(_SECONDS_BETWEEN_SAVES, lambda: self._save_again(saved))
            raise

    def _save_again(self, saved: _Saved) -> None:
        with contextlib.suppress(OSError):
            self.save_state(saved.state)

    def load_state(self) -> Any:
        """What was last saved. None if nothing was, or if it is damaged."""
        try:
            saved = self._state_file.load()
        except UnusableState as error:
            self.set_status("saved state", f"the saved state is not used: {error}")
            return None
        return saved and saved.state
