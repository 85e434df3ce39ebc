"""Tests deploy/haproxy.cfg with three replicas."""

import getpass
import itertools
import os
import re
import signal
import socket
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from support.models import make_gguf_file, make_mmproj_file, make_scripted_model
from support.programs import ROOT
from support.server import CHAT, TIMEOUT_SECONDS, Response, Server, make_user_request, wait_until

# A 1x1 transparent PNG.
IMAGE_BASE64 = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNgYGBgAAAABQABeqhXUAAAAABJRU5ErkJggg=="
SYSTEM_MESSAGE = {"role": "system", "content": "Be brief. " * 150}  # exceeds the 1 KiB fallback hash input


class Proxy(Server):
    """A client for HAProxy. The `model` field of a response is the index of the replica that served it."""

    def __init__(self, replicas, listener, log):
        self.replicas, self._log_path = replicas, Path(log.name)
        self.host, self.port = listener.getsockname()


@contextmanager
def start_cluster(model, *flags):
    with ExitStack() as stack:
        replicas = [stack.enter_context(Server(model, "--alias", n, *flags)) for n in range(3)]
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        log = stack.enter_context(tempfile.NamedTemporaryFile("ab"))
        environment = {f"RUNNEL_REPLICA_{n}": f"127.0.0.1:{replica.port}" for n, replica in enumerate(replicas, 1)}
        environment |= {"RUNNEL_LISTEN": f"fd@{listener.fileno()}", "RUNNEL_PROXY_USER": getpass.getuser()}
        command = ["/usr/sbin/haproxy", "-db", "-f", ROOT / "deploy/haproxy.cfg"]
        process = subprocess.Popen(
            command, env=os.environ | environment, pass_fds=[listener.fileno()], stdout=log, stderr=log
        )
        stack.enter_context(process)
        stack.callback(process.kill)
        proxy = Proxy(replicas, listener, log)
        listener.close()
        assert proxy.send("/health").status == 200, proxy.read_log()
        yield proxy


@pytest.fixture(scope="module")
def proxy():
    with start_cluster(make_gguf_file("vl"), "--mmproj", make_mmproj_file("vl"), "-c", 32768) as instance:
        yield instance


def make_text_part(text):
    return {"type": "text", "text": text}


INITIAL_MESSAGE_BUILDERS = {
    "a question": lambda text: make_user_request(text)["messages"],
    "a shared system prompt": lambda text: [SYSTEM_MESSAGE, *make_user_request(text)["messages"]],
    "typed content": lambda text: [SYSTEM_MESSAGE, *make_user_request([make_text_part(text)])["messages"]],
    "an image first": lambda text: make_user_request(
        [{"type": "image_url", "image_url": {"url": IMAGE_BASE64}}, make_text_part(text)]
    )["messages"],
}


def run_conversation(proxy, messages, headers=None):
    """Sends three turns, asserts that turns 2 and 3 hit the prefix cache, and returns the replica's name."""
    responses = []
    for turn in range(3):
        response = proxy.send(CHAT, {"messages": messages, "max_tokens": 1}, headers)
        assert response.status == 200, response.text
        responses.append(response.json())
        messages = [*messages, {"role": "assistant", "content": "Yes."}, {"role": "user", "content": f"And {turn}?"}]
    for previous_usage, next_usage in itertools.pairwise(response["usage"] for response in responses):
        recomputed_token_count = 20  # tokens recomputed to restore the convolution state
        assert (
            next_usage["prompt_tokens_details"]["cached_tokens"]
            >= previous_usage["prompt_tokens"] - recomputed_token_count
            > 0
        )
    [replica] = {response["model"] for response in responses}
    return replica


@pytest.mark.parametrize("name", INITIAL_MESSAGE_BUILDERS)
def test_haproxy_keeps_conversation_affinity_and_uses_all_replicas(proxy, name):
    prompts = (f"{n}: tell me all about the number {n}, please, with {name}." for n in range(15))
    with ThreadPoolExecutor(4) as executor:
        assert set(
            executor.map(lambda prompt: run_conversation(proxy, INITIAL_MESSAGE_BUILDERS[name](prompt)), prompts)
        ) == {
            "0",
            "1",
            "2",
        }


def test_haproxy_routes_by_conversation_id_header(proxy):
    initial_messages = [SYSTEM_MESSAGE, *make_user_request("Hello.")["messages"]]
    assert {run_conversation(proxy, initial_messages, {"X-Conversation-Id": f"talk-{n}"}) for n in range(15)} == {
        "0",
        "1",
        "2",
    }


def test_haproxy_routes_by_body_prefix_when_body_exceeds_buffer(proxy):
    def get_replica_name(n, padding_bytes):
        return proxy.chat(make_user_request(f"Question {n}."), max_tokens=1, padding="x" * padding_bytes)["model"]

    assert [get_replica_name(n, 1_000_000) for n in range(9)] == [get_replica_name(n, 0) for n in range(9)]


def get_running_counts(proxy):
    return [replica.get_metrics()["vllm:num_requests_running"] for replica in proxy.replicas]


@pytest.mark.parametrize("stream", [False, True])
def test_haproxy_balances_identical_prompts_and_cancels_on_disconnect(proxy, stream):
    def count_cancellations():
        return sum(replica.read_log().count("cancelled") for replica in proxy.replicas)

    with ExitStack() as connections:
        for count in range(1, 17):
            connections.enter_context(
                proxy.start_request(CHAT, make_user_request("a") | {"ignore_eos": True, "stream": stream})
            )
            wait_until(lambda count=count: sum(get_running_counts(proxy)) == count, "the request to run")
            assert count > 4 or max(get_running_counts(proxy)) == count
        assert min(get_running_counts(proxy)) > 0
        initial_count = count_cancellations()
    wait_until(lambda: count_cancellations() == initial_count + 16, "the cancellations")


def test_haproxy_fails_no_request_when_replica_restarts():
    expected_content = "All is well."
    served_by, stop = [], threading.Event()

    def send_until_stopped(proxy, client):
        for n in itertools.count():
            if stop.is_set():
                return
            body = make_user_request(f"Question {n} from {client}.") | {"padding": "x" * 200_000 * (client == 0)}
            chunks = proxy.stream_chat(body)
            assert "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks) == expected_content
            served_by.append(chunks[0]["model"])

    with start_cluster(make_scripted_model(expected_content), "-c", 32768) as proxy, ThreadPoolExecutor(6) as executor:
        clients = [executor.submit(send_until_stopped, proxy, client) for client in range(6)]

        def wait_for_responses(*replicas):
            start = len(served_by)

            def have_responded():
                assert not any(client.done() and client.exception() for client in clients), proxy.read_log()[-3000:]
                return all(served_by[start:].count(replica) >= 10 for replica in replicas)

            wait_until(have_responded, f"responses from {replicas}")

        try:
            wait_for_responses("0", "1", "2")
            with proxy.start_request(
                CHAT, make_user_request("a") | {"stream": True, "ignore_eos": True, "max_tokens": 3000}
            ) as long_stream:
                stopped_index = int(wait_until(lambda: peek_model_name(long_stream), "the stream to begin"))
                replica = proxy.replicas[stopped_index]
                replica.process.send_signal(signal.SIGTERM)
                wait_until(
                    lambda: f"replica{stopped_index + 1} is DOWN" in proxy.read_log(), "the health check to fail"
                )
                wait_for_responses(*{"0", "1", "2"} - {str(stopped_index)})
                *_, last, done = Response.read(long_stream).parse_events()
            assert (last["timings"]["predicted_n"], done, replica.process.wait(TIMEOUT_SECONDS)) == (3000, "[DONE]", 0)
            assert "3000 generated" in replica.read_log().split("finishing the requests in progress")[1]
            with Server(make_scripted_model(expected_content), "--alias", "new", "--port", replica.port):
                wait_for_responses("new")
        finally:
            stop.set()
        for client in clients:
            client.result()


def peek_model_name(connection):
    match = re.search(rb'"model":"(\d)"', connection.recv(4096, socket.MSG_PEEK))
    return match and match[1]
