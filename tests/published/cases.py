"""Prompts for the published models. A case has an expected output only if even the smallest model produces it."""

import base64
import io
from dataclasses import dataclass
from pydoc_data.topics import topics

from PIL import Image, ImageDraw

from support.server import Json, make_user_request


@dataclass(frozen=True)
class ChatCase:
    name: str
    text: str
    # regex that the output must contain; a tool call is formatted as `name(JSON arguments)`
    expected: str | None = None
    tools: list[Json] | None = None
    image: Image.Image | None = None

    def make_request(self) -> Json:
        if self.image is None:
            return make_user_request(self.text) | {"tools": self.tools}
        file = io.BytesIO()
        self.image.save(file, "PNG")  # JPEG decoders differ by more than the tolerance
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": self.text}]
        return make_user_request(parts) | {"tools": self.tools}


def _draw_blue_circle() -> Image.Image:
    """Returns an image large enough for two tiles and a thumbnail, off center so that the tile order matters."""
    image = Image.new("RGB", (1280, 720), "white")
    ImageDraw.Draw(image).circle((520, 340), 260, fill="blue")
    return image


_WEATHER_TOOL = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Get the current weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "The name of the city."}},
            "required": ["city"],
        },
    },
}

# Longer than one prefill chunk of 512 tokens.
PASSAGE = ChatCase("passage", f"{topics['objects'][:3000]}\n\nExplain this text to a beginner, at length.")
CAPITAL = ChatCase("capital", "What is the capital of France?", expected="Paris")
WEATHER = ChatCase(
    "tool call",
    "What is the weather in Paris right now?",
    expected=r'^get_weather\(\{"city": ?"Paris',
    tools=[_WEATHER_TOOL],
)
IMAGE = ChatCase(
    "image", "Describe the shape in this image and its color.", expected=r"(?i)\bblue\b", image=_draw_blue_circle()
)

# Math and code have the highest acceptance length, which best separates a correct drafter from a broken one.
DRAFT_CASES = (
    ChatCase("sum", "A train goes 180 km in 2.5 hours. How far does it go in 4 hours? Work it out step by step."),
    ChatCase("equation", "Solve 3x + 7 = 5x - 11 for x, step by step, and check the result."),
    ChatCase("code", "Write a Python function that merges two sorted lists."),
)
