"""Images in chat requests."""

import base64
import functools
import http.server
import io
import random
import threading

import pytest
from PIL import Image

from support.models import make_gguf_file, make_mmproj_file
from support.server import CHAT, Server, extract_choices, make_user_request, to_data_url


def make_png(seed, size=(40, 40)):
    Image.frombytes("RGB", (8, 8), random.Random(seed).randbytes(192)).resize(size).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def make_image_request(*urls, text="What is it?", **overrides):
    parts = [{"type": "image_url", "image_url": {"url": url, **overrides}} for url in urls]
    return make_user_request([*parts, {"type": "text", "text": text}]) | {"max_tokens": 1, "logprobs": True}


def get_first_choice(server, request):
    return extract_choices(server.chat(request))[0]


def count_image_tokens(server, *urls, **overrides):
    """Reads the token count from a context overflow error, which avoids running the vision tower."""

    def count_prompt_tokens(request):
        return server.send(CHAT, request).expect_error(400)["n_prompt_tokens"]

    context_length = server.send("/props").json()["default_generation_settings"]["n_ctx"]
    overhead = count_prompt_tokens(make_image_request(text="~" * context_length)) - context_length
    return (
        count_prompt_tokens(make_image_request(*urls, text="~" * (context_length - overhead), **overrides))
        - context_length
    )


def make_vision_server(*flags):
    return Server(make_gguf_file("vl"), "--mmproj", make_mmproj_file("vl"), "-c", 1024, *flags)


def test_image_token_count_matches_transformers(vision_server):
    assert count_image_tokens(vision_server, to_data_url(make_png(1, (1, 1)))) == 66
    assert count_image_tokens(vision_server, to_data_url(make_png(1, (1280, 720)))) == 769
    assert count_image_tokens(vision_server, to_data_url(make_png(1, (1280, 720))), detail="low") == 21 * 12 + 2


def test_tiling_flags_change_image_token_count():
    with make_vision_server("--image-max-tiles", 1, "--image-max-tokens", 16) as server:
        assert count_image_tokens(server, to_data_url(make_png(1, (900, 900)))) == 16 + 2


def test_images_keep_order_and_are_encoded_once(vision_server):
    first, second = to_data_url(make_png(2)), to_data_url(make_png(3))
    before = vision_server.get_metrics()["runnel_encoded_views_total"]
    expected = get_first_choice(vision_server, make_image_request(first, second))
    assert get_first_choice(vision_server, make_image_request(second, first)) != expected
    assert get_first_choice(vision_server, make_image_request(first, second)) == expected
    response = vision_server.chat(make_image_request(first, second, text="Why <image>?"))
    assert response["usage"]["prompt_tokens_details"]["cached_tokens"] >= 2 * 66 - 64
    assert vision_server.get_metrics()["runnel_encoded_views_total"] == before + 2


def test_base64_variants_decode_to_same_image(vision_server):
    file = make_png(2)
    expected = get_first_choice(vision_server, make_image_request(to_data_url(file)))
    for text in (base64.encodebytes(file), base64.urlsafe_b64encode(file).rstrip(b"=")):
        assert get_first_choice(vision_server, make_image_request("data:;base64," + text.decode())) == expected
    assert get_first_choice(vision_server, make_image_request(base64.b64encode(file).decode())) == expected


@pytest.mark.parametrize(
    ("url", "expected_error"),
    [
        ("data:image/png;base64,@@@", "base64"),
        ("data:image/png,abc", "base64"),
        (to_data_url(b"hello there"), ""),
        (to_data_url(make_png(1)[:100]), "PNG"),
        ("", ""),
        ("cat.png", "must start with"),
    ],
    ids=range(6),
)
def test_invalid_image_error_names_content_part(vision_server, url, expected_error):
    message = vision_server.send(CHAT, make_image_request(to_data_url(make_png(2)), url)).expect_error(400)["message"]
    assert "messages[0].content[1]" in message and expected_error in message


def test_excess_images_are_rejected_before_decoding(vision_server):
    assert "128" in vision_server.send(CHAT, make_image_request(*["broken"] * 129)).expect_error(400)["message"]
    error = vision_server.send(CHAT, make_image_request(*[to_data_url(make_png(2))] * 100, "broken")).expect_error(400)
    assert error["type"] == "exceed_context_size_error"


def test_text_model_rejects_images(text_server):
    assert (
        "messages[0].content[0]"
        in text_server.send(CHAT, make_image_request(to_data_url(make_png(2)))).expect_error(400)["message"]
    )


@pytest.fixture
def media_directory(tmp_path):
    """A directory with one image and a symbolic link to an image outside the directory."""
    directory = tmp_path / "média"
    directory.mkdir()
    (directory / "a cat.png").write_bytes(make_png(2))
    (tmp_path / "média-other.png").write_bytes(make_png(2))
    (directory / "link.png").symlink_to(tmp_path / "média-other.png")
    return directory


@pytest.fixture
def image_server(media_directory):
    """Serves the media directory over HTTP on loopback. Yields the base URL and the list of requested paths."""
    requested_paths = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requested_paths.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=media_directory)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}", requested_paths
        server.shutdown()


def test_image_urls_are_disabled_by_default(vision_server, media_directory, image_server):
    base_url, requested_paths = image_server
    for url, flag in (
        (f"{base_url}/link.png", "--allow-remote-images"),
        (f"file://{media_directory}/link.png", "--media-path"),
    ):
        assert flag in vision_server.send(CHAT, make_image_request(url)).expect_error(400)["message"]
    assert requested_paths == []


def test_image_urls_are_loaded_and_validated_when_enabled(media_directory, image_server):
    base_url, _ = image_server
    with (media_directory / "huge.png").open("wb") as file:
        file.truncate(49 << 20)
    with make_vision_server("--allow-remote-images", "--media-path", media_directory) as server:
        expected = get_first_choice(server, make_image_request(to_data_url(make_png(2))))
        for url in (f"{base_url}/a%20cat.png", "file://a cat.png", (media_directory / "a cat.png").as_uri()):
            assert get_first_choice(server, make_image_request(url)) == expected
        for name in (
            "../média-other.png",
            "link.png",
            media_directory.parent / "média-other.png",
            "absent.png",
            "",
            "%2e%2e",
        ):
            assert (
                "no such file" in server.send(CHAT, make_image_request(f"file://{name}")).expect_error(400)["message"]
            )
        assert "404" in server.send(CHAT, make_image_request(f"{base_url}/absent.png")).expect_error(400)["message"]
        for url in (f"{base_url}/huge.png", "file://huge.png"):
            assert "48" in server.send(CHAT, make_image_request(url)).expect_error(400)["message"]
