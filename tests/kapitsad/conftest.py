import os

import pytest

from kapitsad.cli import main
from tests.serving import is_setting


@pytest.fixture
def home(tmp_path, monkeypatch):
    """An empty KAPITSAD_HOME of a user with no settings."""
    for name in list(filter(is_setting, os.environ)):
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("KAPITSAD_HOME", str(tmp_path / "state"))
    (tmp_path / "state").mkdir()
    return tmp_path / "state"


@pytest.fixture
def kapitsad(home, capsys):
    """Run a command in this process, for its exit status and all that it printed."""

    def run(*words):
        status = main([str(word) for word in words])
        return status, "".join(capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from tests.checkpoints import save_tiny

    return save_tiny(tmp_path_factory.mktemp("models") / "tiny", "llama", tokenizer=True)
