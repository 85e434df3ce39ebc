import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any, Literal, overload

from runnel._calls import Chunks, Json, ModelHandle, Request
from runnel._images import encode_message_images

Texts = str | Sequence[str] | Sequence[int] | Sequence[Sequence[int]]


def _make_source_flag(source: str | os.PathLike[str]) -> str:
    looks_like_repository = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+(:[\w.-]+)?(?<!\.gguf)", source)
    return (
        f"--hf-repo={source}"
        if looks_like_repository and not os.path.exists(source)
        else f"--model={os.fspath(source)}"
    )


def _convert_option_to_flags(name: str, value: object) -> Iterator[str]:
    flag = ("-" if len(name) == 1 else "--") + name.replace("_", "-")
    if isinstance(value, bool):
        yield flag if value else "--no-" + flag.lstrip("-")
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _convert_option_to_flags(name, item)
    elif isinstance(value, os.PathLike):
        yield f"{flag}={os.fspath(value)}"
    elif value is not None:
        yield f"{flag}={json.dumps(value) if isinstance(value, dict) else value}"


def _start_stream(results: Chunks) -> Chunks:
    """Waits for the first chunk, so that an invalid request raises in the call instead of during iteration."""

    def generate_chunks() -> Chunks:
        with closing(results):
            first = next(results)
            yield {}  # consumed by next() below
            yield first
            yield from results

    next(stream := generate_chunks())
    return stream


class Model:
    """A model in this process. Concurrent calls from several threads are batched."""

    def __init__(self, path_or_repo: str | os.PathLike[str], **options: object) -> None:
        """Loads a GGUF file, a Hugging Face directory or OWNER/NAME[:QUANT], which is downloaded if not cached.

        The options are the server's long flags, such as ctx_size=4096 for `--ctx-size 4096`.
        """
        flags = [flag for name, value in options.items() for flag in _convert_option_to_flags(name, value)]
        self._handle = ModelHandle([_make_source_flag(path_or_repo), *flags])

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancels the requests that are running, and frees the model."""
        self._handle.close()

    @overload
    def chat(self, messages: Iterable[Json], *, stream: Literal[False] = False, **fields: Any) -> Json: ...
    @overload
    def chat(self, messages: Iterable[Json], *, stream: Literal[True], **fields: Any) -> Chunks: ...
    @overload
    def chat(self, messages: Iterable[Json], *, stream: bool, **fields: Any) -> Json | Chunks: ...
    def chat(self, messages: Iterable[Json], *, stream: bool = False, **fields: Any) -> Json | Chunks:
        """/v1/chat/completions. A content list may also contain strings and images (paths, bytes or Pillow images)."""
        body = {"messages": [encode_message_images(message) for message in messages], **fields}
        return self._generate("/v1/chat/completions", body, stream)

    @overload
    def complete(self, prompt: Texts, *, stream: Literal[False] = False, **fields: Any) -> Json: ...
    @overload
    def complete(self, prompt: Texts, *, stream: Literal[True], **fields: Any) -> Chunks: ...
    @overload
    def complete(self, prompt: Texts, *, stream: bool, **fields: Any) -> Json | Chunks: ...
    def complete(self, prompt: Texts, *, stream: bool = False, **fields: Any) -> Json | Chunks:
        """/v1/completions."""
        return self._generate("/v1/completions", {"prompt": prompt, **fields}, stream)

    def embed(self, input: Texts, **fields: Any) -> Json:
        """/v1/embeddings."""
        return self._send_request("/v1/embeddings", {"input": input, **fields})

    def rerank(self, query: str, documents: Sequence[str], **fields: Any) -> Json:
        """/v1/rerank."""
        return self._send_request("/v1/rerank", {"query": query, "documents": documents, **fields})

    def _send_request(self, route: str, body: Json) -> Json:
        [response] = Request(self._handle, route, body).iterate_results()
        return response

    def _generate(self, route: str, body: Json, stream: bool) -> Json | Chunks:
        if stream:
            return _start_stream(Request(self._handle, route, body | {"stream": True}).iterate_results())
        return self._send_request(route, body)
