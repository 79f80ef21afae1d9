"""The example of docs/adding-a-feature.md, applied to a copy of the source."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

from tests.functional.base import Scenario, address
from tests.functional.frames import Tap, broadcast, udp

ROOT = Path(__file__).parents[2]


class TestTheExample(Scenario):
    def test_it_limits_floods_and_plan_knows_of_it(self):
        blocks = dict(
            re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/adding-a-feature.md").read_text(), re.S)
        )
        copy = self.lab.folder / "source"
        shutil.copytree(ROOT / "dpagent", copy / "dpagent")
        (copy / "dpagent/features/storm_control.py").write_text(blocks["python"])
        subprocess.run(["git", "apply"], input=blocks["diff"], text=True, cwd=copy, check=True)
        self.program = ["env", f"PYTHONPATH={copy}", sys.executable, "-P", "-m", "dpagent"]
        host, network = self.create_host(), self.create_network("n")
        self.client.create_port("a", "n", "h1", address(11))
        self.client.create_port("b", "n", "h1", address(12))
        a, b = self.boot("a", "b")

        def passed(frame):
            with Tap(a) as sender, Tap(b) as receiver:
                for _ in range(30):
                    sender.send(frame)
                self.drain()
                return receiver.raw_frames().count(bytes(frame))

        assert passed(broadcast(a)) == 30
        network["broadcast_pps"] = 2
        (draft := self.lab.folder / "next.yaml").write_text(self.client.text())
        assert "+ storm control n\n" in host.agent.command("plan", draft).stdout
        self.apply()
        assert 0 < passed(broadcast(a)) < 30 == passed(udp(a, b))
