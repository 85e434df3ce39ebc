import pytest

from support.server import Server
from support.weather_scenario import make_weather_model


@pytest.fixture(scope="session")
def weather_server():
    """A server for the scripted weather model, with a context length of 1024 tokens."""
    with Server(make_weather_model(), "-c", 1024) as server:
        yield server
