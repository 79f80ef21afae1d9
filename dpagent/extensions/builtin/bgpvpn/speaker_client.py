"""The extension's end of the speaker process: finding or starting it, and hearing from it."""

import contextlib
import fcntl
import functools
import os
import socket
import subprocess
import sys
import termios
import threading
import time
from collections.abc import Callable
from pathlib import Path

import msgspec
import psutil

from dpagent.extensions.api import L2AgentApi
from dpagent.extensions.builtin.bgpvpn.talk import NOTHING, Desired, News

_SPEAKER = f"{__package__}.speaker"
_SECONDS_BETWEEN_STARTS = 1
_SECONDS_BETWEEN_PROBES, _PROBES_UNTIL_FROZEN = 2, 10


class SpeakerClient:
    """The callbacks run on the extension's thread. No more is read while `may_read` is clear."""

    def __init__(
        self, api: L2AgentApi, on_news: Callable[[News], None], on_loss: Callable[[str], None]
    ) -> None:
        self.may_read = threading.Event()
        self._api, self._on_news, self._on_loss = api, on_news, on_loss
        self._desired: Desired | None = None
        self._lock = threading.Lock()
        self._connection: socket.socket | None = None
        self._is_running = False
        self._process: subprocess.Popen[bytes] | None = None

    def configure(self, desired: Desired) -> None:
        with self._lock:
            if desired == self._desired:
                return
            self._desired = desired
            if self._connection:
                # The reader notices a broken connection, and says it all again.
                with contextlib.suppress(OSError):
                    self._connection.sendall(desired.line())
            elif not self._is_running:
                self._is_running = True
                threading.Thread(target=self._run, name="bgpvpn speaker", daemon=True).start()

    def _run(self) -> None:
        while True:
            try:
                folder = self._api.request_folder()
                # A speaker that ends with a probe unread resets the connection.
                with contextlib.suppress(ConnectionResetError):
                    self._listen(folder)
                why = f"it has ended or was frozen; see {folder}/speaker.log"
            except (OSError, msgspec.DecodeError) as error:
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
        return bool(self._desired and self._desired.peers)

    def _listen(self, folder: Path) -> None:
        with socket.socket(socket.AF_UNIX) as connection:
            self._connect(connection, folder)
            threading.Thread(target=self._probe, args=(connection, folder), daemon=True).start()
            with self._lock:
                self._connection = connection
                connection.sendall((self._desired or NOTHING).line())
            with connection.makefile("rb") as lines:
                for text in lines:
                    self.may_read.clear()
                    news = msgspec.json.decode(text, type=News)
                    self._api.call_later(0, functools.partial(self._on_news, news))
                    self.may_read.wait()

    def _probe(self, connection: socket.socket, folder: Path) -> None:
        """End a speaker that no longer reads. The probe is a space, which speakers of every release skip."""
        unread_for = 0
        # The reader closes the connection when it is lost.
        with contextlib.suppress(OSError, ValueError):
            while unread_for < _PROBES_UNTIL_FROZEN:
                time.sleep(_SECONDS_BETWEEN_PROBES)
                unread_for = unread_for + 1 if any(fcntl.ioctl(connection, termios.TIOCOUTQ, bytes(4))) else 0
                if not unread_for and self._lock.acquire(blocking=False):
                    try:
                        connection.sendall(b" ")
                    finally:
                        self._lock.release()
            # An earlier agent may have started it. No other speaker writes to this log.
            for process in psutil.process_iter(["cmdline"]):
                with contextlib.suppress(OSError, psutil.Error):
                    is_speaker = _SPEAKER in (process.info["cmdline"] or ())
                    if is_speaker and (folder / "speaker.log").samefile(f"/proc/{process.pid}/fd/1"):
                        process.kill()
            connection.shutdown(socket.SHUT_RDWR)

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
