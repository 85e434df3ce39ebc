"""Runs `runnel pull` and distinguishes an unavailable Hub from a Runnel failure."""

import re
import subprocess
from pathlib import Path

from support.programs import find_program

# Any other message counts as a Runnel failure, so a reworded message cannot hide one.
_HUB_ERROR_PATTERN = re.compile(
    r"answered with status (40[1348]|429|451|5\d\d)|the request to \S+ failed|repository is gated|offline mode is on"
)


class HubUnavailableError(Exception):
    """The Hub rejected the download or is unreachable."""


class ModelDownloader:
    """Pulls each repository once and caches the result, including a failure."""

    def __init__(self) -> None:
        self._pulls: dict[str, subprocess.CompletedProcess[str]] = {}

    def download(self, repository: str) -> list[Path]:
        """Returns the model's path, followed by its mmproj path if it has one."""
        if repository not in self._pulls:
            command = [str(find_program("runnel")), "pull", repository]
            self._pulls[repository] = subprocess.run(command, capture_output=True, text=True)
        pull = self._pulls[repository]
        if pull.returncode == 0:
            return [Path(line) for line in pull.stdout.splitlines()]
        reason = pull.stderr.strip().rpartition("\n")[2]
        if pull.returncode == 1 and _HUB_ERROR_PATTERN.search(reason):
            raise HubUnavailableError(reason)
        raise RuntimeError(f"pull exited with status {pull.returncode}: {reason}")
