"""`dpagent support-bundle`."""

import argparse
import io
import json
import subprocess
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor

from dpagent.agent.support.contents import Contents
from dpagent.agent.support.redaction import Redactor
from dpagent.common.errors import BadInput, Failure, explain
from dpagent.common.files import replace_file

_FOLDER = "dpagent-support"
_AT_ONCE = 4


def main(arguments: argparse.Namespace) -> int:
    output = arguments.output
    if not output.parent.is_dir() or (output.exists() and not output.is_file()):
        raise BadInput(f"--output {str(output)!r} is not a file in a folder that exists")
    contents = Contents(arguments.config)
    redactor, files, missing = Redactor(contents.settings), {}, []
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        for name, job in [(name, pool.submit(gather)) for name, gather in contents.gatherers()]:
            try:
                found = redactor.data(job.result())
                files[name] = found if isinstance(found, str) else json.dumps(found, indent=1)
            except (Failure, OSError, subprocess.TimeoutExpired) as error:
                missing.append(redactor.text(f"{name} is missing: {explain(error)}"))
    if missing:
        files["missing.txt"] = "\n".join([*missing, ""])
    replace_file(output, _archive(files), mode=0o600)
    print("\n".join([*missing, f"wrote {len(files)} files to {output}"]))
    return 0


def _archive(files: dict[str, str]) -> bytes:
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, text in files.items():
            data, member = text.encode(errors="replace"), tarfile.TarInfo(f"{_FOLDER}/{name}")
            member.size, member.mtime = len(data), int(time.time())
            archive.addfile(member, io.BytesIO(data))
    return packed.getvalue()
