"""Runs the blocking calls of the C API on worker threads, because a ctypes call delays KeyboardInterrupt."""

import atexit
import ctypes
import json
import logging
import os
import queue
import threading
import weakref
from collections.abc import Generator
from contextlib import suppress
from typing import Any, TypeVar

from runnel._library import Callback, Error, library

Json = dict[str, Any]
Chunks = Generator[Json, None, None]
T = TypeVar("T")

_log_callback = Callback(lambda line, _user: logging.getLogger("runnel").info(line.decode()))
_running_requests: dict["Request", threading.Thread] = {}


def _wait_for_item(items: "queue.SimpleQueue[T]") -> T:
    while True:
        with suppress(queue.Empty):
            return items.get(timeout=0.1)  # on Windows, Ctrl-C does not interrupt an unbounded wait


class ModelHandle:
    """Owns a `runnel_model`. Garbage collection closes the model, for example after an interrupted load."""

    def __init__(self, arguments: list[str]) -> None:
        if any("\0" in argument for argument in arguments):
            raise Error("an option must not contain a NUL character")
        self._lock = threading.RLock()
        errors: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        argv = (ctypes.c_char_p * (len(arguments) + 1))(*map(os.fsencode, arguments), None)

        def load_model() -> None:
            error_buffer = ctypes.create_string_buffer(4096)
            self._handle: int | None = library.runnel_open(argv, _log_callback, None, error_buffer, len(error_buffer))
            self._close = weakref.finalize(self, library.runnel_close, self._handle)
            errors.put(None if self._handle else error_buffer.value.decode(errors="replace"))

        threading.Thread(target=load_model, name="runnel load", daemon=True).start()
        if (error := _wait_for_item(errors)) is not None:
            raise Error(error)

    def close(self) -> None:
        with self._lock:
            self._close()

    def create_request(self, route: str, body: bytes) -> int:
        """Passes a null model after `close`; the library rejects such a request."""
        with self._lock:
            handle: int | None = library.runnel_request_new(
                self._handle if self._close.alive else None, route.encode(), body
            )
        if handle is None:
            raise MemoryError
        return handle


class Request:
    def __init__(self, model: ModelHandle, route: str, body: Json) -> None:
        self._model = model  # keeps the model alive while the request runs
        self._handle = model.create_request(route, json.dumps(body, allow_nan=False).encode())
        weakref.finalize(self, library.runnel_request_free, self._handle).atexit = False

    def cancel(self) -> None:
        library.runnel_request_cancel(self._handle)

    def iterate_results(self) -> Chunks:
        """Yields the stream's chunks, or the non-streaming response. Any early exit cancels the request."""
        events: queue.SimpleQueue[bytes | int] = queue.SimpleQueue()  # the chunks, then the status

        def run_request() -> None:
            events.put(library.runnel_request_run(self._handle, Callback(lambda chunk, _user: events.put(chunk)), None))
            del _running_requests[self]

        try:
            _running_requests[self] = thread = threading.Thread(target=run_request, name="runnel request", daemon=True)
            thread.start()
            while isinstance(event := _wait_for_item(events), bytes):
                yield json.loads(event)
        finally:
            self.cancel()
        response = library.runnel_request_reply(self._handle)
        if event != 200:
            raise Error(json.loads(response)["error"]["message"] if response else "out of memory", event)
        if response:
            yield json.loads(response)


@atexit.register
def _cancel_running_requests() -> None:
    """Joins running requests: during finalization, Python kills a thread in a callback, which crashes the library."""
    for request, thread in _running_requests.copy().items():
        if thread.is_alive():
            request.cancel()
            thread.join()
