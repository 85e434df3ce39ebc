"""CUDA driver calls, and handling of driver, GPU and memory failures."""

import collections
import contextlib
import ctypes
import re
import subprocess

import gguf
import pytest

from support.adapters import make_random_lora_tensors, save_peft_directory
from support.models import make_gguf_file, make_scripted_model
from support.programs import find_program, get_build_directory
from support.server import CHAT, Server, make_clean_environment, make_user_request


def run_prompt(*flags):
    command = [find_program("runnel"), "run", "-m", make_scripted_model("Hello."), "-t", 1, *flags, "Hi"]
    return subprocess.run(
        list(map(str, command)),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        env=make_clean_environment(),
        timeout=300,
    )


def extract_note(result):
    assert (result.returncode, result.stdout) == (0, "Hello.\n"), result.stderr
    (note,) = re.findall("note: (.*)", result.stderr)
    return note


def read_call_counts(trace):
    return collections.Counter(trace.read_text().split())


def test_gpu_falls_back_to_cpu_when_driver_is_missing():
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1")
        pytest.skip("this machine has an NVIDIA driver")
    reasons = "no NVIDIA driver was found|this build has no CUDA support"
    assert re.match(f"using the CPU, not the GPU: ({reasons})", extract_note(run_prompt("-ngl", 99)))


@pytest.mark.parametrize("flags", [(), ("-ngl", 0)], ids=str)
def test_driver_is_not_loaded_unless_gpu_is_requested(gpu_emulator, tmp_path, flags):
    gpu_emulator(trace=tmp_path / "trace")
    result = run_prompt(*flags)
    assert result.stdout == "Hello.\n" and "note" not in result.stderr
    assert not (tmp_path / "trace").exists()


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"capability": 75}, "Emulated GPU has compute capability 7.5; Runnel needs 8.0 or more"),
        ({"driver": 11080}, "the NVIDIA driver supports CUDA 11.8, and this build needs 1"),
        ({"capability": 110, "old_compiler": 1}, "only PTX for compute capability 11.0, and a driver for CUDA"),
        ({"fault": 1}, "disagree on a Q4_0 matmul of 1 rows"),
        ({"failing": "cuInit:1"}, "cuInit failed: emulated failure (CUDA error 999)"),
        ({"failing": "cuModuleLoadData:1"}, "cuModuleLoadData failed"),
        ({"failing": "cuMemAllocFromPoolAsync:9"}, "cuMemAllocFromPoolAsync failed"),
        ({"failing": "cuLaunchKernelEx:2"}, "cuLaunchKernelEx failed"),
        ({"failing": "cuMemFreeAsync:1"}, "cuMemFreeAsync failed"),
        ({"failing": "cuStreamEndCapture:1"}, "cuStreamEndCapture failed"),
        ({"failing": "cuGraphLaunch:1"}, "cuGraphLaunch failed"),
    ],
    ids=lambda value: "-".join(map(str, next(iter(value.items())))) if isinstance(value, dict) else "",
)
def test_gpu_reports_load_failure_and_falls_back_to_cpu(gpu_emulator, settings, reason):
    gpu_emulator(**settings)
    note = extract_note(run_prompt("-ngl", 99))
    assert note.startswith("using the CPU, not the GPU: ") and reason in note


def test_gpu_memory_shortage_is_an_error_unless_ngl_is_auto(gpu_emulator):
    gpu_emulator(mib=100)
    # The available memory excludes the cuBLASLt workspace.
    sizes_pattern = r"the model needs 2\d\d(\.\d+)? MiB and 68(\.0+)? MiB is available"
    result = run_prompt("-ngl", 99)
    assert result.returncode == 1 and re.search(f"not enough memory on Emulated GPU: {sizes_pattern}", result.stderr)
    assert re.match(f"using the CPU, not the GPU: {sizes_pattern}", extract_note(run_prompt("-ngl", "auto")))


def test_integrated_gpu_counts_page_cache_as_free_memory(gpu_emulator):
    gpu_emulator(page_cache_mib=4000)
    assert "the model needs" in extract_note(run_prompt("-ngl", "auto"))
    gpu_emulator(integrated=1)
    assert extract_note(run_prompt("-ngl", "auto")).startswith("using the GPU")


@pytest.mark.parametrize("capability", [80, 87, 90, 100, 120])
def test_configured_architectures_load_without_jit_compilation(gpu_emulator, capability):
    configured_architectures = re.search(
        "RUNNEL_CUDA_ARCHITECTURES:STRING=(.*)", (get_build_directory() / "CMakeCache.txt").read_text()
    )[1]
    nvcc_architectures = subprocess.check_output(["nvcc", "--list-gpu-code"], text=True).split()
    if str(capability) not in configured_architectures.split(";") or f"sm_{capability}" not in nvcc_architectures:
        pytest.skip("this build omits the architecture")
    gpu_emulator(
        capability=capability, old_compiler=1, failing="cuStreamCreate:1"
    )  # the first call after module loading
    assert "cuStreamCreate failed" in extract_note(run_prompt("-ngl", 99))


def test_gpu_falls_back_to_cpu_when_adapters_are_loaded(gpu_emulator, tmp_path):
    save_peft_directory(tmp_path, make_random_lora_tensors("dense", seed=0))
    with Server(make_gguf_file("dense"), "-ngl", 99, "--lora", tmp_path) as server:
        assert "using the CPU, not the GPU: LoRA adapters are not supported" in server.read_log()
        assert server.chat(make_user_request("Hi"), max_tokens=2)["usage"]["completion_tokens"] == 2


def test_gpu_generates_when_cublaslt_is_missing(gpu_emulator):
    gpu_emulator(capability=80, no_blas=1)
    result = run_prompt("-ngl", 99)
    assert result.stdout == "Hello.\n"
    cublaslt_note, device_note = re.findall("note: (.*)", result.stderr)
    assert cublaslt_note.startswith("prompts will be slow without cuBLASLt") and device_note.startswith(
        "using the GPU, Emulated GPU"
    )


@pytest.mark.parametrize("fields", [{"temperature": 0}, {"top_k": 40}, {"top_k": 0, "repeat_penalty": 1.1}], ids=str)
def test_decode_step_uses_one_upload_one_graph_and_downloads_only_its_token(gpu_emulator, tmp_path, fields):
    model = make_gguf_file("moe", "Q4_0")
    trace = tmp_path / "trace"
    gpu_emulator(trace=trace)
    with Server(model, "-ngl", 99, "--spec-type", "none") as server:

        def count_calls(token_count):
            before = read_call_counts(trace)
            request = {"prompt": [5, 6, 7], "n_predict": token_count, "ignore_eos": True, "cache_prompt": False}
            server.post("/completion", request | fields)
            return read_call_counts(trace) - before

        count_calls(8)
        count_calls(4)
        calls = count_calls(8) - count_calls(4)
    names = [
        "cuMemcpyHtoDAsync_v2",
        "cuGraphLaunch",
        "cuMemcpyDtoHAsync_v2",
        "8",
        "cuEventRecord",
        "cuEventSynchronize",
    ]
    assert {name: count for name, count in calls.items() if not name.startswith("kernel:")} == dict.fromkeys(names, 4)


def test_row_that_needs_the_host_is_downloaded_alone(gpu_emulator, tmp_path):
    model = make_gguf_file("dense", "Q4_0")
    row_bytes = 4 * len(gguf.GGUFReader(model).fields["tokenizer.ggml.tokens"].data)
    gpu_emulator(trace=tmp_path / "trace")
    request = {"prompt": [5, 6, 7], "ignore_eos": True}
    with (
        Server(model, "-ngl", 99, "--spec-type", "none") as server,
        server.start_request("/completion", request | {"n_predict": 1000}),
    ):
        server.wait_for_load(1)
        before = read_call_counts(tmp_path / "trace")
        server.post("/completion", request | {"n_predict": 4, "dry_multiplier": 1})
        calls = read_call_counts(tmp_path / "trace") - before
    assert calls[str(row_bytes)] == 4 and calls["16"] == 4  # 16 bytes are the tokens of a batch of two rows


def test_decode_step_uses_one_graph_and_dequantizes_no_weights_above_64_rows(gpu_emulator, tmp_path):
    trace = tmp_path / "trace"
    gpu_emulator(trace=trace)
    with Server(make_gguf_file("dense", "Q4_0"), "-ngl", 99, "-np", 65, "--spec-type", "none") as server:

        def count_calls(token_count):
            before = read_call_counts(trace)
            request = {"prompt": [[token] for token in range(300, 365)], "max_tokens": token_count, "ignore_eos": True}
            server.post("/v1/completions", request | {"temperature": 0, "cache_prompt": False})
            return read_call_counts(trace) - before

        first_calls = count_calls(4)
        count_calls(3)  # a launch sequence becomes a graph on its second occurrence
        calls = count_calls(4) - count_calls(3)
    assert first_calls["cublasLtMatmul"] > 0
    # The one dequantize_rows launch is the token embedding lookup.
    assert calls["cuGraphLaunch"] == calls["cuEventSynchronize"] == calls["kernel:dequantize_rows"] == 1
    assert calls["cuLaunchKernelEx"] == calls["cublasLtMatmul"] == 0


def test_conv_state_download_uses_one_synchronization(gpu_emulator, tmp_path):
    gpu_emulator(trace=tmp_path / "trace")
    with Server(make_gguf_file("dense", "Q4_0"), "-ngl", 99) as server:
        before = read_call_counts(tmp_path / "trace")
        server.post("/completion", {"prompt": [5, 6, 7], "n_predict": 1})
        # One synchronization each for the convolution state and the clamped value count.
        assert (read_call_counts(tmp_path / "trace") - before)["cuStreamSynchronize"] == 2


def test_gpu_failure_fails_only_current_request_and_leaks_nothing(gpu_emulator, tmp_path):
    gpu_emulator(trace=tmp_path / "trace", failing="cuGraphLaunch:6")
    with Server(make_gguf_file("dense", "Q4_0"), "-ngl", 99, "--spec-type", "none") as server:
        request = make_user_request("Hi") | {"max_tokens": 8, "ignore_eos": True}
        assert "cuGraphLaunch failed" in server.send(CHAT, request).expect_error(500)["message"]
        assert server.chat(request)["usage"]["completion_tokens"] == 8
    calls = read_call_counts(tmp_path / "trace")
    assert calls["cuMemAllocFromPoolAsync"] == calls["cuMemFreeAsync"] > 0
    assert calls["cuGraphInstantiateWithFlags"] == calls["cuGraphExecDestroy"] > 0
    assert calls["cuEventCreate"] == calls["cuEventDestroy_v2"] > 0
    assert calls["cuMemAllocHost_v2"] == calls["cuMemFreeHost"] > 0
    assert calls["cuDevicePrimaryCtxRelease_v2"] == 1


def test_gpu_failure_ends_stream_with_protocol_error_event(gpu_emulator):
    """This test is in tests/cuda because only the emulated driver supports fault injection during a stream."""

    def send_streaming_request(route):
        gpu_emulator(failing="cuGraphLaunch:6")
        with Server(make_gguf_file("dense", "Q4_0"), "-ngl", 99, "--spec-type", "none") as server:
            return server.send(route, make_user_request("Hi") | {"input": "Hi", "stream": True, "temperature": 0})

    *_, previous_event, failed_event = send_streaming_request("/v1/responses").parse_named_events()
    assert (failed_event["type"], failed_event["sequence_number"]) == (
        "response.failed",
        previous_event["sequence_number"] + 1,
    )
    assert (failed_event["response"]["status"], failed_event["response"]["error"]["code"]) == ("failed", "server_error")
    assert send_streaming_request("/v1/messages").parse_named_events()[-1]["error"]["type"] == "api_error"
    assert send_streaming_request("/api/chat").text.splitlines()[-1].startswith('{"error":"')
