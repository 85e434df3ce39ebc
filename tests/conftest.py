"""Assigns tests to xdist workers and provides the shared server fixtures.

A test that needs its own flags or exact metric values starts its own server.
"""

import functools
import os
import re
import signal
from collections.abc import Iterator
from pathlib import Path

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")  # test files run in parallel, and the models are small
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits SIGINT as ignored
pytest.register_assert_rewrite("support.server", "support.retrieval_reference")

from support.models import make_gguf_file, make_mmproj_file  # noqa: E402
from support.server import Server  # noqa: E402


@functools.cache
def _get_xdist_group(file: Path) -> str:
    """Groups tests by file, to share fixtures. Files that import torch form one group, because the import is slow."""
    needs_torch = re.search(r"(import|from) (torch|(sentence_)?transformers)|reference_model", file.read_text("utf-8"))
    return "torch" if needs_torch else file.stem


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_get_xdist_group(item.path)))


@pytest.fixture(scope="session")
def text_server() -> Iterator[Server]:
    """A server for a text model with random weights and a context length of 1024 tokens."""
    with Server(make_gguf_file("dense"), "-c", 1024) as server:
        yield server


@pytest.fixture(scope="session")
def vision_server() -> Iterator[Server]:
    """A server for a vision model with random weights and a context length of 4096 tokens."""
    with Server(make_gguf_file("vl"), "--mmproj", make_mmproj_file("vl"), "-c", 4096) as server:
        yield server
