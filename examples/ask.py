"""Streams the response to a prompt from a model in this process. Ctrl-C cancels it.

python3 ask.py "Why is the sky blue?" -m model.gguf
"""

import ctypes
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_void_p

Callback = ctypes.CFUNCTYPE(None, c_char_p, c_void_p)
NO_CALLBACK = Callback()


def load_library(path: str = "librunnel.so.0") -> ctypes.CDLL:
    library = ctypes.CDLL(path)

    def declare_function(name: str, return_type: type | None, *parameter_types: type) -> None:
        function = getattr(library, name)
        function.restype, function.argtypes = return_type, parameter_types

    declare_function("runnel_version", c_char_p)
    declare_function("runnel_open", c_void_p, POINTER(c_char_p), Callback, c_void_p, c_char_p, c_size_t)
    declare_function("runnel_close", None, c_void_p)
    declare_function("runnel_request_new", c_void_p, c_void_p, c_char_p, c_char_p)
    declare_function("runnel_request_run", c_int, c_void_p, Callback, c_void_p)
    declare_function("runnel_request_cancel", None, c_void_p)
    declare_function("runnel_request_reply", c_char_p, c_void_p)
    declare_function("runnel_request_free", None, c_void_p)
    return library


def open_model(library: ctypes.CDLL, options: list[str], on_log: object = NO_CALLBACK) -> int:
    """The caller must keep a reference to `on_log` for as long as the model may call it."""
    argv = (c_char_p * (len(options) + 1))(*map(os.fsencode, options), None)
    error = ctypes.create_string_buffer(512)
    model: int | None = library.runnel_open(argv, on_log, None, error, len(error))
    if model is None:
        raise ValueError(error.value.decode(errors="replace"))
    return model


def print_chunk(text: bytes, _user: int | None) -> None:
    for choice in json.loads(text)["choices"]:
        print(choice["delta"].get("content") or "", end="", flush=True)


def main(prompt: str, *options: str) -> None:
    library = load_library()
    model = open_model(library, list(options))
    body = {"messages": [{"role": "user", "content": prompt}], "stream": True}
    request = library.runnel_request_new(model, b"/v1/chat/completions", json.dumps(body).encode())

    # runnel_request_run blocks, so it runs on a worker thread and the main thread can handle Ctrl-C.
    with ThreadPoolExecutor() as pool:
        try:
            pool.submit(library.runnel_request_run, request, Callback(print_chunk), None).result()
        except KeyboardInterrupt:
            library.runnel_request_cancel(request)
    print()

    response = library.runnel_request_reply(request)
    library.runnel_request_free(request)
    library.runnel_close(model)
    if response:  # a streaming request has a response body only if it failed
        sys.exit(json.loads(response)["error"]["message"])


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(f"usage: {sys.argv[0]} PROMPT OPTION...")
    main(*sys.argv[1:])
