"""LoRA flags, the /lora-adapters route and the `lora` request field."""

import pytest

from support.adapters import make_random_lora_tensors, save_peft_directory
from support.models import make_gguf_file
from support.server import CHAT, Server, extract_choices, make_user_request

ROUTE = "/lora-adapters"
HELLO_REQUEST = make_user_request("Hello.") | {"max_tokens": 4, "logprobs": True}


@pytest.fixture(scope="module")
def adapter_directories(tmp_path_factory):
    return [
        save_peft_directory(tmp_path_factory.mktemp("a:b"), make_random_lora_tensors("dense", seed))
        for seed in range(3)
    ]


def get_scales(server):
    return [entry["scale"] for entry in server.send(ROUTE).json()]


def test_adapter_ids_follow_command_line_order(adapter_directories):
    flags = (
        "--lora-scaled",
        f"{adapter_directories[0]}:0.5",
        "--lora",
        adapter_directories[1],
        "--lora-scaled",
        f"{adapter_directories[2]}:-2",
    )
    with Server(make_gguf_file("dense"), *flags) as server:
        expected = [
            {"id": i, "path": str(adapter_directories[i]), "scale": scale} for i, scale in enumerate([0.5, 1, -2])
        ]
        assert server.send(ROUTE).json() == expected


def test_request_lora_field_overrides_server_scales(adapter_directories, text_server):
    with Server(
        make_gguf_file("dense"),
        "--lora",
        f"{adapter_directories[0]},{adapter_directories[1]}",
        "--lora-init-without-apply",
    ) as server:
        assert get_scales(server) == [0, 0]
        base = extract_choices(text_server.chat(HELLO_REQUEST))
        second_adapter = [{"id": 1, "scale": 0.75}]
        adapted = extract_choices(server.chat(HELLO_REQUEST, lora=second_adapter))
        assert extract_choices(server.chat(HELLO_REQUEST)) == base != adapted

        assert server.post(ROUTE, [{"id": 0, "scale": 1}]) == server.post(ROUTE, second_adapter) == {"success": True}
        assert get_scales(server) == [0, 0.75]
        assert (
            extract_choices(server.chat(HELLO_REQUEST))
            == extract_choices(server.chat(HELLO_REQUEST, lora=[]))
            == adapted
        )
        assert extract_choices(server.chat(HELLO_REQUEST, lora=[{"id": 0, "scale": 0}])) == base
        server.post(ROUTE, [])
        assert extract_choices(server.chat(HELLO_REQUEST)) == base


def test_invalid_adapter_list_is_rejected_and_scales_are_unchanged(adapter_directories):
    cases = [
        ({"id": 0}, "array"),
        ([3], "an object"),
        ([{"scale": 1}], "id"),
        ([{"id": 0, "scale": 0}, {"id": 1, "scale": 1}], "[1].id"),
        ([{"id": -1}], "id"),
        ([{"id": 0, "scale": "1"}], "scale"),
        ([{"id": 0, "scale": 1e39}], "scale"),
    ]
    with Server(make_gguf_file("dense"), "--lora", adapter_directories[0]) as server:
        for body, expected_error in cases:
            assert expected_error in server.send(ROUTE, body).expect_error(400)["message"]
            assert expected_error in server.send(CHAT, HELLO_REQUEST | {"lora": body}).expect_error(400)["message"]
        assert get_scales(server) == [1]


def test_setting_scale_fails_when_no_adapter_is_loaded(text_server):
    assert get_scales(text_server) == []
    assert "none was loaded" in text_server.send(ROUTE, [{"id": 0, "scale": 1}]).expect_error(400)["message"]


def test_model_field_selects_adapter_by_name(tmp_path, text_server):
    first, second, duplicate = (tmp_path / name for name in ("sql", "a/chat", "b/chat"))
    for seed, directory in enumerate((first, second, duplicate)):
        directory.mkdir(parents=True)
        save_peft_directory(directory, make_random_lora_tensors("dense", seed))
    flags = ("--lora-scaled", f"{first}/:0.5", "--lora", second, "--lora", duplicate)
    with Server(make_gguf_file("dense"), *flags) as server:
        expected = extract_choices(server.chat(HELLO_REQUEST, lora=[{"id": 0, "scale": 0.5}]))
        assert extract_choices(server.chat(HELLO_REQUEST, model="sql")) == expected
        assert (
            extract_choices(server.chat(HELLO_REQUEST, model="other"))
            == extract_choices(server.chat(HELLO_REQUEST))
            != expected
        )
        assert "adapters 1 and 2" in server.send(CHAT, HELLO_REQUEST | {"model": "chat"}).expect_error(400)["message"]
    with Server(make_gguf_file("dense"), "--lora", first, "--lora-init-without-apply") as server:
        expected = extract_choices(server.chat(HELLO_REQUEST, lora=[{"id": 0, "scale": 1}]))
        assert (
            extract_choices(server.chat(HELLO_REQUEST, model="sql"))
            == expected
            != extract_choices(text_server.chat(HELLO_REQUEST))
        )
        request = {"model": "sql:latest", "messages": HELLO_REQUEST["messages"], "stream": False}
        response = server.post(
            "/api/chat", request | {"options": {"num_predict": 4, "temperature": 0, "repeat_penalty": 1}}
        )
        assert response["message"]["content"] == expected[0]["content"]
