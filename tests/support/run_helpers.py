"""Shared helpers for the tests of `runnel run`.

A random model's greedy output depends on every prompt token, so output equal to the server's shows that the messages
were the same.
"""

import base64
from pathlib import Path
from typing import Any

from PIL import Image

from support.server import Server

MAX_TOKENS = 12
GREEDY_FLAGS = ("-t", 1, "-n", MAX_TOKENS, "--temp", 0, "--repeat-penalty", 1)


def get_server_content(server: Server, request: dict[str, Any]) -> str:
    return str(server.chat(request, max_tokens=MAX_TOKENS)["choices"][0]["message"]["content"])


def ensure_trailing_newline(text: str) -> str:
    return text.removesuffix("\n") + "\n"


def write_image_part(path: Path, color: str) -> dict[str, Any]:
    """Writes a solid-color image to `path` and returns it as an image_url content part."""
    Image.new("RGB", (40, 30), color).save(path)
    return {"type": "image_url", "image_url": {"url": "data:;base64," + base64.b64encode(path.read_bytes()).decode()}}
