"""Edits Hugging Face model directories, and reads and compares GGUF files with the `gguf` package."""

import hashlib
import json
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from support.models import make_hf_directory, write_safetensors
from support.models_random import RANDOM_MODELS, Tensors
from support.programs import find_program


def finalize_gguf(writer: Any) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def save_tensors(path: Path, tensors: Tensors, framework: str = "pt") -> None:
    """Writes a safetensors file with unaligned tensor data, which readers must support."""
    write_safetensors(path, tensors, framework, misalignment=1)


class HfCheckpoint:
    """A mutable copy of a model directory from `support.models`. Modify `tensors`, then call `save`."""

    def __init__(self, name: str, path: Path) -> None:
        self.path = Path(shutil.copytree(make_hf_directory(name), path))
        self.tensors = RANDOM_MODELS[name]().tensors

    def save(self) -> Path:
        save_tensors(self.path / "model.safetensors", self.tensors)
        return self.path

    def shard(self, count: int) -> None:
        files = {name: f"model-{i % count + 1:05}-of-{count:05}.safetensors" for i, name in enumerate(self.tensors)}
        for file in set(files.values()):
            save_tensors(self.path / file, {name: self.tensors[name] for name in files if files[name] == file})
        self.edit("model.safetensors.index.json", weight_map=files)
        (self.path / "model.safetensors").unlink()

    def read(self, file: str = "config.json") -> Any:
        return json.loads((self.path / file).read_text()) if (self.path / file).exists() else {}

    def edit(self, file: str = "config.json", **changes: object) -> Path:
        """Updates top-level keys of the JSON file `file`. A value of None removes the key."""
        settings = {key: value for key, value in (self.read(file) | changes).items() if value is not None}
        (self.path / file).write_text(json.dumps(settings))
        return self.path


@dataclass
class GgufContents:
    metadata: dict[str, Any]
    types: dict[str, str]
    values: Tensors
    raw_bytes: dict[str, bytes]


def read_gguf(path: Path) -> GgufContents:
    """Parses a GGUF file. The result is cached by file content, because parsing is slow; do not modify it."""
    digest = hashlib.sha256(path.read_bytes()).digest()
    if digest not in _gguf_cache:
        _gguf_cache[digest] = _parse_gguf(path)
    return _gguf_cache[digest]


_gguf_cache: dict[bytes, GgufContents] = {}


def _parse_gguf(path: Path) -> GgufContents:
    reader = gguf.GGUFReader(path)
    return GgufContents(
        {name: field.contents() for name, field in reader.fields.items() if not name.startswith("GGUF.")},
        {t.name: t.tensor_type.name for t in reader.tensors},
        {
            t.name: np.array(t.data if t.name == "d2t" else gguf.dequantize(t.data, t.tensor_type))
            for t in reader.tensors
        },
        {t.name: t.data.tobytes() for t in reader.tensors},
    )


def assert_same_model(
    actual: GgufContents, expected: GgufContents, ignored_keys: tuple[str, ...] = (), tolerance: float = 0
) -> None:
    """Compares all tensors, and each metadata key of `expected` except name, size label and `ignored_keys`."""
    assert actual.values.keys() == expected.values.keys()
    for name, values in expected.values.items():
        assert actual.values[name].shape == values.shape, name
        np.testing.assert_allclose(actual.values[name], values, rtol=0, atol=tolerance, err_msg=name)
    for key in expected.metadata.keys() - {"general.name", "general.size_label", *ignored_keys}:
        assert actual.metadata.get(key) == expected.metadata[key], key


def run_runnel(*arguments: object, **options: Any) -> subprocess.CompletedProcess[str]:
    command = [str(argument) for argument in (find_program("runnel"), *arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, **options)


def convert_and_read(directory: Path, output: Path, *flags: object) -> GgufContents:
    result = run_runnel("convert", directory, "-o", output, "--force", *flags)
    assert result.returncode == 0, result.stderr
    return read_gguf(output)


def run_expecting_error(*arguments: object, **options: Any) -> str:
    """Runs `runnel`, asserts exit status 1, and returns its single error line."""
    result = run_runnel(*arguments, **options)
    assert result.returncode == 1, result.stderr
    [line] = [line for line in result.stderr.splitlines() if line.startswith("runnel: ")]
    return line


def rewrite_gguf(
    source: Path, path: Path, keys: dict[str, Any] | None = None, tensors: dict[str, Any] | None = None
) -> Path:
    """Copies `source` to `path`, overriding the metadata in `keys` and the tensors in `tensors`.

    A tensor value of None removes the tensor. A quantized tensor is a tuple of its byte rows and its type name.
    """
    reader = gguf.GGUFReader(source)
    keys = keys or {}
    writer = gguf.GGUFWriter(path, keys.pop("general.architecture", reader.fields["general.architecture"].contents()))
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            writer.add_key_value(name, keys.pop(name, field.contents()), field.types[0], sub_type=field.types[-1])
    for name, value in keys.items():
        writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    for name, values in ({tensor.name: tensor.data for tensor in reader.tensors} | (tensors or {})).items():
        if isinstance(values, tuple):
            writer.add_tensor(name, values[0], raw_dtype=gguf.GGMLQuantizationType[values[1]])
        elif values is not None:
            writer.add_tensor(name, values)
    finalize_gguf(writer)
    return path
