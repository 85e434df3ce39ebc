"""Tests an installed wheel with only the standard library. Arguments: a scripted model and its expected output."""

import subprocess
import sys
import sysconfig
from importlib.metadata import version
from pathlib import Path

import runnel

path, expected_text = sys.argv[1:]
messages = [{"role": "user", "content": "Hi"}]
assert runnel.__version__ == version("runnel-lfm") and Path(runnel.__file__).with_name("py.typed").exists()

with runnel.Model(path) as model:
    assert model.chat(messages)["choices"][0]["message"]["content"] == expected_text
    chunks = model.chat(messages, stream=True)
    assert (
        "".join(choice["delta"].get("content") or "" for chunk in chunks for choice in chunk["choices"])
        == expected_text
    )
    unfinished_stream = model.chat(messages, stream=True, ignore_eos=True)

command: list[str | Path] = [Path(sysconfig.get_path("scripts"), "runnel"), "run", "-m", path, "Hi"]
assert subprocess.check_output(command, stdin=subprocess.DEVNULL).decode() == expected_text + "\n"
print("it works")
