import os

import pytest

from support.programs import get_build_directory


@pytest.fixture
def gpu_emulator(monkeypatch):
    """Makes child processes load the GPU emulator. Returns a function that sets EMULATED_GPU_* variables."""
    library_directory = get_build_directory() / "emulated-gpu"
    if not (library_directory / "libcuda.so.1").exists():
        pytest.skip("this build has no CUDA backend")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(library_directory), prepend=os.pathsep)

    def configure(**settings):
        for name, value in settings.items():
            monkeypatch.setenv(f"EMULATED_GPU_{name.upper()}", str(value))

    return configure


@pytest.fixture
def gpu(request):
    """Selects the physical GPU if RUNNEL_TEST_GPU is set, and the GPU emulator otherwise."""
    if "RUNNEL_TEST_GPU" not in os.environ:
        request.getfixturevalue("gpu_emulator")
