"""--imatrix, with files written as llama-imatrix writes them."""

import struct

import gguf
import numpy as np
import pytest

from support.checkpoints import finalize_gguf, read_gguf, run_expecting_error, run_runnel
from support.models import make_gguf_file


def write_imatrix(path, entries):
    writer = gguf.GGUFWriter(path, "")
    writer.kv_data[0].clear()  # an imatrix file has no architecture key
    writer.add_type("imatrix")
    for name, sums in entries.items():
        writer.add_tensor(f"{name}.in_sum2", sums)
        writer.add_tensor(f"{name}.counts", np.full((len(sums), 1), 100, np.float32))
    finalize_gguf(writer)
    return path


def write_legacy_imatrix(path, entries):
    content = struct.pack("<i", len(entries))
    for name, sums in entries.items():
        content += struct.pack(f"<i{len(name)}sii", len(name), name.encode(), 7, sums.size) + sums.tobytes()
    path.write_bytes(content + struct.pack("<ii4s", 7, 4, b"wiki"))
    return path


@pytest.fixture(scope="module")
def source():
    return read_gguf(make_gguf_file("moe"))


@pytest.fixture
def entries(source):
    """Importance values, as [expert][column], for each matrix of each layer."""
    rng = np.random.default_rng(0)
    return {
        name: rng.lognormal(0, 3, (len(values) if values.ndim == 3 else 1, values.shape[-1])).astype(np.float32)
        for name, values in source.values.items()
        if name.startswith("blk.") and source.types[name] == "F16"
    }


def run_quantize(output_path, quant_type, *flags):
    result = run_runnel("quantize", make_gguf_file("moe"), output_path, quant_type, "--force", *flags)
    assert result.returncode == 0, result.stderr
    return read_gguf(output_path), result.stderr


@pytest.mark.parametrize("quant_type", ["Q4_0", "Q4_K_M", "Q5_K_M"])
def test_imatrix_reduces_weighted_error_of_each_matrix_and_expert(quant_type, source, entries, output_path, tmp_path):
    without_imatrix, _ = run_quantize(output_path, quant_type)
    with_imatrix, log = run_quantize(output_path, quant_type, "--imatrix", write_imatrix(tmp_path / "i.gguf", entries))
    assert (with_imatrix.metadata, with_imatrix.types) == (without_imatrix.metadata, without_imatrix.types)
    assert f"covers {len(entries)} of {len(entries) + 1} quantized tensors" in log
    assert with_imatrix.raw_bytes["token_embd.weight"] == without_imatrix.raw_bytes["token_embd.weight"]
    for name, weights in entries.items():
        errors = [
            ((f.values[name] - source.values[name]) ** 2).sum(-2) * weights for f in (with_imatrix, without_imatrix)
        ]
        assert (errors[0].sum(-1) < 0.6 * errors[1].sum(-1)).all(), name


def test_imatrix_output_is_invariant_to_file_format_and_thread_count(entries, output_path, tmp_path):
    from_gguf, _ = run_quantize(output_path, "Q4_0", "--imatrix", write_imatrix(tmp_path / "new", entries), "-t", 1)
    from_legacy, _ = run_quantize(
        output_path, "Q4_0", "--imatrix", write_legacy_imatrix(tmp_path / "old", entries), "-t", 3
    )
    assert from_legacy.raw_bytes == from_gguf.raw_bytes


def test_imatrix_does_not_increase_error_of_expert_without_inputs(source, entries, output_path, tmp_path):
    name = next(name for name in entries if "_exps" in name)
    entries[name][2] = 0
    files = [
        run_quantize(output_path, "Q4_0", *flags)[0]
        for flags in (("--imatrix", write_imatrix(tmp_path / "i", entries)), ())
    ]
    error_with_imatrix, error_without_imatrix = (
        np.linalg.norm(file.values[name][2] - source.values[name][2]) for file in files
    )
    assert error_with_imatrix < error_without_imatrix


def test_imatrix_rejects_invalid_files(entries, output_path, tmp_path):
    def get_quantize_error(path):
        return run_expecting_error("quantize", make_gguf_file("moe"), output_path, "Q4_0", "--imatrix", path)

    name, path = next(iter(entries)), tmp_path / "imatrix"
    assert "covers none" in get_quantize_error(write_imatrix(path, {"blk.99.ffn_up.weight": entries[name]}))
    assert f"160 values for tensor {name}; expected 192" in get_quantize_error(
        write_imatrix(path, {name: entries[name][:, :160]})
    )
    for invalid_factor in (np.nan, np.inf, -1):
        assert f"for {name}; expected a sum of squares" in get_quantize_error(
            write_legacy_imatrix(path, {name: entries[name] * invalid_factor})
        )
    valid_content = write_legacy_imatrix(path, entries).read_bytes()
    for content in (
        b"",
        valid_content[:3],
        valid_content[:30],
        valid_content[:-20],
        b"\xff" * 64,
        b"some text" * 9,
        make_gguf_file("moe").read_bytes(),
    ):
        path.write_bytes(content)
        assert "not a complete importance matrix" in get_quantize_error(path)
    assert not output_path.exists()
