"""Declares the C API of the bundled librunnel for ctypes."""

import ctypes
import sys
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path

Callback = ctypes.CFUNCTYPE(None, c_char_p, c_void_p)


class Error(Exception):
    """Raised when a model fails to load or a request fails. The text is the server's error message."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status  # the HTTP status that the server would return; None for a load error


def _load_library() -> ctypes.CDLL:
    suffix = {"win32": "dll", "darwin": "dylib"}.get(sys.platform, "so")
    loaded = ctypes.CDLL(str(Path(__file__).with_name("native") / f"librunnel.{suffix}"))

    def declare_function(name: str, return_type: type | None, *parameter_types: type) -> None:
        function = getattr(loaded, name)
        function.restype, function.argtypes = return_type, parameter_types

    declare_function("runnel_version", c_char_p)
    declare_function("runnel_open", c_void_p, POINTER(c_char_p), Callback, c_void_p, c_char_p, c_size_t)
    declare_function("runnel_close", None, c_void_p)
    declare_function("runnel_request_new", c_void_p, c_void_p, c_char_p, c_char_p)
    declare_function("runnel_request_run", c_int, c_void_p, Callback, c_void_p)
    declare_function("runnel_request_cancel", None, c_void_p)
    declare_function("runnel_request_reply", c_char_p, c_void_p)
    declare_function("runnel_request_free", None, c_void_p)
    return loaded


library = _load_library()
