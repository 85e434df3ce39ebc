"""A decode step is submitted before its predecessor is collected, and the output is that of sequential steps."""

import json

import pytest

from support.models import make_gguf_file
from support.server import Server

REQUEST = {"prompt": [5, 6, 7], "seed": 3, "n_predict": 40, "return_tokens": True, "ignore_eos": True}
SEQUENTIAL = {"n_probs": 1}  # log-probabilities need the logits on the host, so their steps never overlap


@pytest.fixture
def server(gpu_emulator, tmp_path):
    gpu_emulator(trace=tmp_path / "trace")
    with Server(make_gguf_file("dense", "Q4_0"), "-ngl", 99, "--gpu-exact", "--spec-type", "none") as running_server:
        yield running_server


@pytest.fixture
def take_step_events(tmp_path):
    """Returns a function that gives the new events of the trace: S for each submitted and C for each collected step."""

    def take():
        trace = tmp_path / "trace"
        letters = {"cuEventRecord": "S", "cuEventSynchronize": "C"}
        events = "".join(letters.get(call, "") for call in trace.read_text().split())
        trace.write_text("")
        return events

    return take


@pytest.mark.parametrize(
    "fields", [{"temperature": 0, "repeat_penalty": 1.3}, {"temperature": 1.5, "top_k": 0, "top_p": 0.9}], ids=str
)
def test_overlapping_steps_generate_same_tokens_across_page_boundary(server, take_step_events, fields):
    take_step_events()
    overlapped = server.post("/completion", REQUEST | fields)["tokens"]
    assert take_step_events() == "SC" + "S" + "SC" * 38 + "C"  # the prefill, then 39 decode steps
    assert server.post("/completion", REQUEST | fields | SEQUENTIAL)["tokens"] == overlapped
    assert "SS" not in take_step_events()
    assert len(overlapped) == 40 and len(set(overlapped)) > 5


def test_stop_string_discards_step_in_flight(server, take_step_events):
    request = REQUEST | {"temperature": 1, "n_predict": 16}
    full = server.post("/completion", request | SEQUENTIAL | {"cache_prompt": False})
    pieces = [entry["token"] for entry in full["completion_probabilities"]]
    stop = next(
        piece for i, piece in enumerate(pieces[4:-2], 4) if piece.isalpha() and piece not in "".join(pieces[:i])
    )
    expected = server.post("/completion", request | SEQUENTIAL | {"stop": [stop], "cache_prompt": False})
    take_step_events()

    stopped = server.post("/completion", request | {"stop": [stop]})
    token_count = stopped["tokens_predicted"]
    assert take_step_events().count("S") == token_count + 1
    assert (stopped["content"], stopped["tokens"], stopped["stop_type"]) == (
        expected["content"],
        expected["tokens"],
        "word",
    )

    # The discarded step wrote to the KV cache and the convolution state, from which this request continues.
    prompt = request["prompt"] + full["tokens"][:token_count]
    continued = server.post("/completion", request | {"prompt": prompt, "n_predict": 16 - token_count})
    assert continued["timings"]["cache_n"] == len(prompt) - 1
    assert continued["tokens"] == full["tokens"][token_count:]


def test_cancellation_in_flight_leaves_other_sequence_unchanged(server, take_step_events):
    request = REQUEST | {"temperature": 1, "stream": True}
    expected = server.post("/completion", request | SEQUENTIAL | {"stream": False})["tokens"]
    with server.start_request("/completion", request | {"prompt": [8, 9], "n_predict": 1000}) as cancelled:
        server.wait_for_load(1)
        with server.start_request("/completion", request) as kept, kept.makefile("rb") as lines:
            events = (json.loads(line.removeprefix(b"data: ")) for line in lines if line.startswith(b"data: "))
            tokens = []
            while len(tokens) < 5:
                tokens += next(events)["tokens"]
            steps = take_step_events()
            assert steps.count("S") > steps.count("C")  # a step is in flight
            cancelled.close()
            while not (event := next(events))["stop"]:
                tokens += event["tokens"]
    assert tokens == expected
    server.wait_for_load(0)
    metrics = server.get_metrics()
    assert metrics["vllm:kv_cache_usage_perc"] == 0 and metrics["llamacpp:tokens_predicted_total"] < 200
