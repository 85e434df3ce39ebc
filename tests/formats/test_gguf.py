"""Reading GGUF files that the `gguf` package wrote, and rejecting invalid ones."""

import json
import math
import random
import struct
import subprocess

import gguf
import numpy as np
import pytest

from support.checkpoints import finalize_gguf
from support.programs import find_program

TENSORS = {f"t{i}": np.arange(64 * (i + 1), dtype=np.float32).reshape(i + 1, 2, 32) for i in range(5)}


def write_test_gguf(path, alignment=None, **options):
    writer = gguf.GGUFWriter(path, "lfm2", **options)
    writer.add_array("words", ["a", "bc"])
    writer.add_array("sizes", [1, 2, 3])
    if alignment:
        writer.add_custom_alignment(alignment)
    for name, values in TENSORS.items():
        writer.add_tensor(name, values)
    finalize_gguf(writer)
    return path


def run_reader(path):
    return subprocess.run([find_program("formats_driver"), "read", path], capture_output=True, timeout=20)


def assert_contains_tensors(path):
    result = run_reader(path)
    assert result.returncode == 0, result.stderr
    remaining = result.stdout
    for expected_name, expected in TENSORS.items():
        line, remaining = remaining.split(b"\n", 1)
        name, block_type, shape = line.decode().split(" ", 2)
        unpadded_shape = expected.shape[1:] if len(expected) == 1 else expected.shape
        assert (name, block_type, json.loads(shape)[::-1]) == (expected_name, "F32", list(unpadded_shape))
        assert remaining.startswith(expected.tobytes())
        remaining = remaining[expected.nbytes :]
    assert not remaining


def get_read_error(path):
    result = run_reader(path)
    assert result.returncode == 1, result.stderr
    return result.stderr.decode().replace(str(path.parent), "")


def patch_field(data, marker, relative_offset, field_format, value):
    offset = data.index(marker) + len(marker) + relative_offset
    return data[:offset] + struct.pack(field_format, value) + data[offset + struct.calcsize(field_format) :]


@pytest.fixture
def path(tmp_path):
    return write_test_gguf(tmp_path / "m.gguf")


def test_gguf_reader_accepts_version_2_and_custom_alignment(path):
    assert_contains_tensors(path)
    path.write_bytes(patch_field(path.read_bytes(), b"GGUF", 0, "<I", 2))
    assert_contains_tensors(path)
    assert_contains_tensors(write_test_gguf(path, alignment=4096))


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_gguf_reader_opens_split_model_from_any_shard(tmp_path, small_first_shard):
    write_test_gguf(tmp_path / "m.gguf", split_max_tensors=2, small_first_shard=small_first_shard)
    shards = sorted(tmp_path.iterdir())
    assert len(shards) == 3 + small_first_shard
    for shard in shards:
        assert_contains_tensors(shard)


def test_gguf_reader_reports_wrong_missing_and_renamed_shards(tmp_path):
    write_test_gguf(tmp_path / "m.gguf", split_max_tensors=2)
    first, second, third = sorted(tmp_path.iterdir())
    second.write_bytes(third.read_bytes())
    assert "m-00002-of-00003.gguf is not shard 2 of 3" in get_read_error(first)
    second.unlink()
    assert "missing: /m-00002-of-00003.gguf" in get_read_error(first)
    assert "must end in -00001-of-00003.gguf" in get_read_error(first.rename(tmp_path / "renamed.gguf"))


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [
        (b"", "empty"),
        (b"GG", "truncated"),
        (bytes(5000), "starts with zeros"),
        (b"\n<!DOCTYPE html><title>404</title>", "HTML page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (b"Entry not found", "web server's message"),
        (struct.pack("<Q", 2) + b"{}", "safetensors file; specify its directory"),
        (b'{"model_type": "lfm2"}', "specify its directory"),
        (b"PK\3\4" + bytes(30), "PyTorch"),
        (b"hello", "not a GGUF file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_gguf_reader_identifies_other_file_formats(path, content, expected_error):
    path.write_bytes(content)
    assert expected_error in get_read_error(path)


@pytest.mark.parametrize(
    ("marker", "relative_offset", "field_format", "value", "expected_error"),
    [
        (b"GGUF", 0, "<I", 1, "version 1"),
        (b"GGUF", 0, ">I", 3, "big-endian"),
        (b"GGUF", 4, "<Q", 2**60, f"{2**60} tensors"),
        (b"GGUF", 12, "<Q", 2**60, f"{2**60} keys"),
        (b"GGUF", 20, "<Q", 2**63, "key 1 of 3 has a name of"),
        (b"words", 0, "<I", 99, "key words has unknown value type 99"),
        (b"words", 4, "<I", 9, "array of arrays"),
        (b"words", 8, "<Q", 2**64 - 1, "key words runs past the end"),
        (b"sizes", 8, "<Q", 2**62, "key sizes runs past the end"),
        (b"sizes", -5, "5s", b"words", "key words appears twice"),
        (b"t1", -2, "2s", b"t0", "tensor t0 appears twice"),
        (b"t1", 0, "<I", 5, "tensor t1 has 5 dimensions"),
        (b"t1", 4, "<Q", 0, "invalid shape [0, 2, 2]"),
        (b"t1", 4, "<Q", 2**62, "invalid shape"),
        (b"t1", 4, "<Q", 64, "overlaps tensor t2"),
        (b"t1", 28, "<I", 12, "rows of 32 values, but Q4_K needs a multiple of 256"),
        (b"t1", 28, "<I", 41, "Q1_0 needs a multiple of 128"),
        (b"t1", 28, "<I", 42, "Q2_0 needs a multiple of 64"),
        (b"t1", 28, "<I", 15, "block type Q8_K"),
        (b"t1", 28, "<I", 777, "unknown block type 777"),
        (b"t1", 32, "<Q", 7, "invalid offset 7"),
        (b"t1", 32, "<Q", 2**64 - 32, "invalid offset"),
    ],
)
def test_gguf_reader_reports_invalid_field(path, marker, relative_offset, field_format, value, expected_error):
    path.write_bytes(patch_field(path.read_bytes(), marker, relative_offset, field_format, value))
    assert expected_error in get_read_error(path)


def test_gguf_reader_rejects_zero_alignment(path):
    path.write_bytes(patch_field(write_test_gguf(path, alignment=64).read_bytes(), b"general.alignment", 4, "<I", 0))
    assert "general.alignment must be a power of two" in get_read_error(path)


def test_gguf_reader_reports_truncation_at_any_offset(path):
    content = path.read_bytes()
    for size in [*range(1, 400, 7), len(content) // 2, len(content) - 1]:
        path.write_bytes(content[:size])
        assert "truncated" in get_read_error(path)


def test_gguf_reader_does_not_crash_on_corrupt_header(path):
    content, rng = path.read_bytes(), random.Random(0)
    header_size = len(content) - 4 * sum(math.prod(values.shape) for values in TENSORS.values())
    for _ in range(150):
        corrupted = bytearray(content)
        corrupted[rng.randrange(header_size)] = rng.choice([0, 1, 0x7F, 0x80, 0xFF])
        path.write_bytes(corrupted)
        assert run_reader(path).returncode in (0, 1)
