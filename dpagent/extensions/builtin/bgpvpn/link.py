"""The extension's end of the speaker process: finding or starting it, and hearing from it."""

import contextlib
import functools
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from dpagent.extensions.api import L2AgentApi
from dpagent.extensions.builtin.bgpvpn.talk import NOTHING, News, Wishes

_SPEAKER = f"{__package__}.speaker"
_SECONDS_BETWEEN_STARTS = 1


class Link:
    """The callbacks run on the extension's thread. No more is read while `may_read` is clear."""

    def __init__(
        self, api: L2AgentApi, on_news: Callable[[News], None], on_loss: Callable[[str], None]
    ) -> None:
        self.may_read = threading.Event()
        self._api, self._on_news, self._on_loss = api, on_news, on_loss
        self._wishes: Wishes | None = None
        self._lock = threading.Lock()
        self._connection: socket.socket | None = None
        self._is_running = False
        self._process: subprocess.Popen[bytes] | None = None

    def wish(self, wishes: Wishes) -> None:
        with self._lock:
            if wishes == self._wishes:
                return
            self._wishes = wishes
            if self._connection:
                # The reader notices a broken connection, and says it all again.
                with contextlib.suppress(OSError):
                    self._connection.sendall(wishes.line())
            elif not self._is_running:
                self._is_running = True
                threading.Thread(target=self._run, name="bgpvpn link", daemon=True).start()

    def _run(self) -> None:
        while True:
            try:
                folder = self._api.request_folder()
                self._listen(folder)
                why = f"it has ended; see {folder}/speaker.log"
            except (OSError, ValueError) as error:
                why = str(error)
            with self._lock:
                self._connection = None
                self._is_running = is_wanted = self._is_wanted
            if is_wanted:
                self._api.call_later(0, functools.partial(self._on_loss, why))
            if self._process:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(_SECONDS_BETWEEN_STARTS)
            if not is_wanted:
                return
            time.sleep(_SECONDS_BETWEEN_STARTS)

    @property
    def _is_wanted(self) -> bool:
        return bool(self._wishes and self._wishes.peers)

    def _listen(self, folder: Path) -> None:
        with socket.socket(socket.AF_UNIX) as connection:
            self._connect(connection, folder)
            with self._lock:
                self._connection = connection
                connection.sendall((self._wishes or NOTHING).line())
            with connection.makefile("rb") as lines:
                for text in lines:
                    self.may_read.clear()
                    self._api.call_later(0, functools.partial(self._on_news, News.from_line(text)))
                    self.may_read.wait()

    def _connect(self, connection: socket.socket, folder: Path) -> None:
        descriptor = os.open(folder, os.O_PATH)
        # A socket's address is too short for a long state_path.
        address = f"/proc/self/fd/{descriptor}/speaker.sock"
        try:
            connection.connect(address)
        except (FileNotFoundError, ConnectionRefusedError):
            if not self._is_wanted:
                raise
            self._start(address, folder)
            connection.connect(address)
        finally:
            os.close(descriptor)

    def _start(self, address: str, folder: Path) -> None:
        Path(address).unlink(missing_ok=True)
        with socket.socket(socket.AF_UNIX) as listener, (folder / "speaker.log").open("wb") as log:
            listener.bind(address)
            listener.listen()
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", _SPEAKER],
                stdin=listener.fileno(),
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
