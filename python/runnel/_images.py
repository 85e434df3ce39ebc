"""Encodes the images in chat messages as data URLs."""

import base64
import io
import os
from pathlib import Path
from typing import Any


def _is_image(value: Any) -> bool:
    """Detects Pillow images by duck typing, so that Pillow is not a dependency."""
    return isinstance(value, bytes | bytearray | memoryview | os.PathLike) or hasattr(value, "getexif")


def _to_data_url(image: Any) -> Any:
    if not _is_image(image):
        return image  # a string may come from untrusted JSON, so it is never opened as a path
    if isinstance(image, os.PathLike):
        image = Path(image).read_bytes()
    elif hasattr(image, "getexif"):
        file = io.BytesIO()
        converted = image if image.mode in ("L", "I;16", "RGB", "RGBA") else image.convert("RGBA")
        converted.save(file, "PNG", compress_level=1, exif=image.getexif())
        image = file.getvalue()
    return "data:;base64," + base64.b64encode(image).decode()


def _to_content_part(item: Any) -> Any:
    if isinstance(item, str):
        return {"type": "text", "text": item}
    if _is_image(item):
        return {"type": "image_url", "image_url": {"url": _to_data_url(item)}}
    if isinstance(item, dict) and (image := item.get("image_url")) is not None:
        fields = image if isinstance(image, dict) else {"url": image}
        return item | {"image_url": fields | {"url": _to_data_url(fields.get("url"))}}
    return item


def encode_message_images(message: Any) -> Any:
    content = message.get("content") if isinstance(message, dict) else None
    if not isinstance(content, list | tuple):
        return message
    return message | {"content": [_to_content_part(item) for item in content]}
