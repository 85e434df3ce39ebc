"""Kernel selection on emulated CPUs."""

import os
import platform
import subprocess

import pytest

from support.models import make_gguf_file
from support.programs import find_program


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the program is not built for x86")
@pytest.mark.parametrize(
    ("processor", "expected_kernels"),
    [
        ("Haswell", "avx2, portable"),
        ("Dhyana", "avx2, portable"),  # Hygon
        ("Haswell,vendor=CentaurHauls", "avx2, portable"),  # Zhaoxin
        ("Haswell,vendor=  Shanghai  ", "avx2, portable"),  # Zhaoxin
        ("IvyBridge", "portable"),
    ],
)
def test_kernel_selection_depends_on_cpu_features_not_vendor(processor, expected_kernels):
    command = ["qemu-x86_64", "-cpu", processor, find_program("runnel"), "bench", "-m", make_gguf_file("dense")]
    result = subprocess.run(
        command, env=os.environ | {"RUNNEL_ISA": "none"}, capture_output=True, text=True, timeout=60
    )
    [line] = [line for line in result.stderr.splitlines() if not line.startswith("qemu")]
    assert line.endswith(f"this processor has {expected_kernels}")
