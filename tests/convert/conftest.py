import pytest

from support.checkpoints import HfCheckpoint


@pytest.fixture
def output_path(tmp_path):
    """An output file path in an empty directory."""
    (tmp_path / "sortie é").mkdir()
    return tmp_path / "sortie é" / "m.gguf"


@pytest.fixture
def copy_checkpoint(tmp_path):
    return lambda name: HfCheckpoint(name, tmp_path / "directory")
