import json
import shlex
import socket
import tomllib

import pytest
import yaml

from kapitsad.api.config import ApiConfig
from kapitsad.cli import main
from kapitsad.commands.connect import CLIENTS, Daemon
from tests.api.models import PLAIN_TEMPLATE, make_model
from tests.api.scripted import serve

KEY = "it's-a-key"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve(make_model(tmp_path_factory.mktemp("model"), PLAIN_TEMPLATE), ApiConfig(api_key=KEY)) as server:
        yield server


@pytest.fixture(autouse=True)
def fresh_home(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("KAPITSAD_HOME", str(tmp_path))
    monkeypatch.delenv("KAPITSAD_API_KEY", raising=False)


def test_settings_are_filled_in_from_the_daemon_that_the_settings_name(server, monkeypatch, capsys):
    monkeypatch.setenv("KAPITSAD_PORT", server.url.rpartition(":")[2])
    monkeypatch.setenv("KAPITSAD_API_KEY", KEY)
    assert main(["connect", "opencode"]) == 0
    printed = capsys.readouterr()
    provider = json.loads(printed.out)["provider"]["kapitsad"]
    assert provider["options"] == {"baseURL": f"{server.url}/v1", "apiKey": KEY}
    assert provider["models"]["tiny"]["limit"]["context"] == 8192
    assert "opencode.json" in printed.err


def test_a_missing_key_is_named(server, capsys):
    assert main(["connect", "codex", "--url", f"{server.url}/v1/"]) == 1
    assert "KAPITSAD_API_KEY" in capsys.readouterr().err


def test_an_absent_daemon_is_reported_with_the_remedy(capsys):
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        assert main(["connect", "zed", "--url", f"127.0.0.1:{unlistening.getsockname()[1]}"]) == 1
    assert "kapitsad serve" in capsys.readouterr().err


@pytest.mark.parametrize("client", sorted(set(CLIENTS) - {"xcode"}))
def test_settings_parse_in_their_own_format_whatever_the_names_hold(client):
    daemon = Daemon("http://127.0.0.1:8123", 'org/a "model" é', 40000, KEY)
    readers = {".toml": tomllib.loads, ".json": json.loads, ".yaml": yaml.safe_load, "Zed's agent": str}
    values = [
        next((read for hint, read in readers.items() if hint in where), shlex.split)(text)
        for where, text in CLIENTS[client](daemon).items()
    ]
    written = json.dumps(values)
    assert daemon.url in written and KEY in written
    assert client == "llama.vscode" or json.dumps(daemon.model)[1:-1] in written


def test_xcode_is_given_the_port():
    assert list(CLIENTS["xcode"](Daemon("http://127.0.0.1:8123", "m", 1, None)).values()) == ["Port: 8123"]
