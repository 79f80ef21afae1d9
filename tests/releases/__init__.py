"""What each release offered and stored. releases.txt names them, and each has a folder of records here."""

import shutil
import sys
from pathlib import Path

FOLDER = Path(__file__).parent
RELEASES = (FOLDER / "releases.txt").read_text().split()


def installation(release):
    """Where tools/test has installed the release, without its dependencies."""
    path = Path(sys.prefix, "releases", release)
    assert (path / "dpagent").is_dir(), f"release {release} is not in {path}; tools/test installs it"
    return path


def python_of(release):
    return ["env", f"PYTHONPATH={installation(release)}", sys.executable, "-P"]


def program_of(release):
    return [*python_of(release), "-m", "dpagent"]


class Record:
    """A file or folder that is written once, by the first test run after its release is listed."""

    def __init__(self, release, name):
        self.path = FOLDER / release / name

    def keep_lines(self, make_lines):
        if not self.path.exists():
            self.path.parent.mkdir(exist_ok=True)
            self.path.write_text("".join(f"{line}\n" for line in sorted(set(make_lines()))))
        return set(self.path.read_text().splitlines())

    def keep_state(self, state_path):
        if not self.path.exists():
            shutil.copytree(state_path, self.path, ignore=shutil.ignore_patterns("*.sock", "*.lock", "*.log"))

    def restore_state(self, state_path):
        shutil.copytree(self.path, state_path)
