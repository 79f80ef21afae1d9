"""Running `dpagent monitor` in a scenario."""

import itertools
import json

from dpagent.lab.waiting import wait_for
from tests.functional.frames import Tap

_numbers = itertools.count()


def whole_lines(path):
    return path.read_text().split("\n")[:-1] if path.exists() else []


def send(guest, *frames):
    with Tap(guest) as tap:
        for frame in frames:
            tap.send(frame)


class Monitor:
    """It is watching by the time that it is made."""

    def __init__(self, host, *arguments):
        self._output = host.folder / f"monitor-{next(_numbers)}.log"
        command = [*host.agent.program, "monitor", f"--config-file={host.agent.config_file}", *arguments]
        with self._output.open("w") as output:
            self.process = host.spawn(*command, output=output)
        wait_for("the monitor to start", lambda: self.lines() or self.process.poll() is not None, 60)
        assert self.lines()[0].startswith("Watching"), self.lines()
        host.switch.drop_cached_flows()

    def lines(self):
        return whole_lines(self._output)

    def reports(self, **fields):
        reports = (json.loads(line) for line in self.lines() if line.startswith("{"))
        return [each for each in reports if fields.items() <= each.items()]

    def skipped(self):
        return sum(each.get("skipped", 0) for each in self.reports())

    def await_report(self, **fields):
        try:
            return wait_for(f"a report with {fields}", lambda: self.reports(**fields))[0]
        finally:
            print(*self.lines()[-3:], sep="\n")

    def kill(self):
        self.process.kill()
        self.process.wait()
