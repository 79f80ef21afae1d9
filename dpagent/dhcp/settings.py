"""What all of a host's DHCP servers have in common."""

from pathlib import Path
from typing import NamedTuple

from dpagent.host.metadata_settings import MetadataSettings


class DhcpSettings(NamedTuple):
    state_path: Path
    domain: str
    metadata: MetadataSettings | None
    lease_seconds: int
