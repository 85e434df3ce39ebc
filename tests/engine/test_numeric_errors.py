"""NaN, infinity and overflow are reported instead of being rounded to finite values."""

import gguf
import numpy as np
import pytest

from support.checkpoints import rewrite_gguf, run_expecting_error
from support.models import make_gguf_file
from support.server import Server, make_user_request

CLAMPED_METRIC = "runnel_kv_clamped_values_total"


def write_modified_model(directory, name, mutate, matrix_type="F32"):
    source = make_gguf_file("dense", matrix_type)
    [values] = (np.array(tensor.data) for tensor in gguf.GGUFReader(source).tensors if tensor.name == name)
    mutate(values)
    return rewrite_gguf(source, directory / "m.gguf", {}, {name: values})


@pytest.mark.parametrize("flags", [(), ("--quantize", "Q4_0"), ("--quantize", "Q8_0")])
@pytest.mark.parametrize("matrix_type", ["F32", "F16"])
@pytest.mark.parametrize(("value", "description"), [(np.nan, "NaN"), (-np.inf, "an infinite value")])
def test_loader_reports_position_of_non_finite_weight(tmp_path, flags, matrix_type, value, description):
    model = write_modified_model(
        tmp_path, "blk.1.ffn_up.weight", lambda values: values[70:71, 5].fill(value), matrix_type
    )
    assert f"blk.1.ffn_up.weight contains {description} at row 70, column 5" in run_expecting_error(
        "run", "-m", model, *flags, "Hi"
    )


def test_loader_reports_weight_that_overflows_block_scale(tmp_path):
    model = write_modified_model(tmp_path, "blk.1.ffn_up.weight", lambda values: values[70].fill(1e9))
    assert "blk.1.ffn_up.weight contains" in run_expecting_error("run", "-m", model, "--quantize", "Q4_0", "Hi")


def test_request_fails_when_forward_pass_overflows(tmp_path):
    model = write_modified_model(tmp_path, "blk.0.shortconv.out_proj.weight", lambda values: values.fill(3e38))
    assert "logits contain NaN or infinity" in run_expecting_error("run", "-m", model, "Hi")


def test_kv_values_clamped_to_f16_are_counted_and_logged_once(tmp_path, text_server):
    names = [tensor.name for tensor in gguf.GGUFReader(make_gguf_file("dense")).tensors if "attn_v" in tensor.name]
    model = write_modified_model(tmp_path, names[0], lambda values: np.multiply(values[:3], 1e12, out=values[:3]))
    with Server(model, "--no-cache-prompt") as server:
        token_count = sum(
            server.chat(make_user_request("Hi"), max_tokens=1)["usage"]["prompt_tokens"] for _ in range(2)
        )
        assert server.get_metrics()[CLAMPED_METRIC] == 3 * token_count
        assert server.read_log().count("were clamped") == 1
    with Server(model, "-ctv", "q8_0") as server:
        server.chat(make_user_request("Hi"), max_tokens=1)
        assert server.get_metrics()[CLAMPED_METRIC] == 0
    text_server.chat(make_user_request("Hi"), max_tokens=1)
    assert text_server.get_metrics()[CLAMPED_METRIC] == 0
