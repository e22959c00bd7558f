import argparse
import re
from pathlib import Path

import pytest

from kapitsad.config.settings import FIELDS, Settings, add_flags, flag, load_settings, spell, stray_variables
from kapitsad.errors import Refused

FILE = """version = 1
model = "~/models/café"
port = 8123
rows = [32, 8, 16]
memory_limit = "12GB"
wire = false
allowed_origins = ["http://localhost:3000/"]
"""


def settings_from(*words):
    parser = argparse.ArgumentParser()
    add_flags(parser)
    return load_settings(parser.parse_args(words))


def test_flags_override_variables_which_override_the_file(home, monkeypatch):
    (home / "settings.toml").write_text("port = 1\nmax_batch = 1\nmax_queue = 1\n")
    monkeypatch.setenv("KAPITSAD_PORT", "2")
    monkeypatch.setenv("KAPITSAD_MAX_BATCH", "2")
    monkeypatch.setenv("KAPITSAD_MAX_QUEUE", "")
    assert settings_from("--port", "3") == Settings(port=3, max_batch=2, max_queue=1)


def test_a_flag_can_take_a_setting_back_to_its_default(home):
    (home / "settings.toml").write_text("kv_bits = 8\nquantize_drafter = true\n")
    assert settings_from() == Settings(kv_bits=8, quantize_drafter=True)
    assert settings_from("--kv-bits", "off", "--quantize-drafter", "auto") == Settings()


def test_ni_kflash_0_means_chain_above_the_file_and_below_our_own_names(home, monkeypatch):
    (home / "settings.toml").write_text('speculation = "tree"')
    monkeypatch.setenv("NI_KFLASH", "0")
    assert settings_from().speculation == "chain"
    assert settings_from("--speculation", "tree").speculation == "tree"
    monkeypatch.setenv("KAPITSAD_SPECULATION", "off")
    assert settings_from().speculation == "off"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_the_file_reads_the_same_however_it_was_saved(home, encoding, line_end):
    (home / "settings.toml").write_bytes(FILE.replace("\n", line_end).encode(encoding))
    assert settings_from() == Settings(
        model=f"{home.parent}/models/café",
        port=8123,
        rows=(8, 16, 32),
        memory_limit=12 * 2**30,
        wire=False,
        allowed_origins=("http://localhost:3000",),
    )


def test_the_home_may_start_with_a_tilde(home, monkeypatch):
    (home / "settings.toml").write_text("port = 1")
    monkeypatch.setenv("KAPITSAD_HOME", "~/state")
    assert settings_from().port == 1


def test_relative_paths_in_the_file_start_at_its_folder(home):
    (home / "settings.toml").write_text('model = "./mine"\ndrafter = "owner/name"\nlog-file = "out.log"')
    assert settings_from() == Settings(model=str(home / "mine"), drafter="owner/name", log_file=home / "out.log")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("memroy_limit = 1", "memroy_limit is not a setting; did you mean memory_limit?"),
        ("[serve]\nport = 1", "remove the heading [serve]"),
        ("version = 2", "has version 2, and this kapitsad reads version 1"),
        ("port = true", "port: expected a whole number from 0 to 65535, not True"),
        ("max-batch = 1\nmax_batch = 2", "max_batch is set twice"),
        ("port = 1\nmodel = 4b", "line 2"),
        ("model = \u201c4b\u201d", "curly quotes"),
        ("port =\u00a01", "no-break spaces"),
        ('api_key = "a"\napi_key_file = "b"', "not both"),
    ],
)
def test_a_mistake_in_the_file_is_named(home, content, message):
    (home / "settings.toml").write_text(content)
    with pytest.raises(Refused, match=re.escape(message)):
        settings_from()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("--memory-limit", "16"),
        ("--memory-limit", "1,5GB"),
        ("--memory-limit", "0"),
        ("--rows", "8,33"),
        ("--rows", ""),
        ("--kv-bits", "4"),
        ("--drain-timeout", "nan"),
        ("--hang-timeout", "0"),
        ("--host", "localhost:8000"),
        ("--host", ""),
        ("--allowed-hosts", "http://mac.local"),
        ("--allowed-origins", "example.com"),
        ("--speculation", "trees"),
        ("--api-key", ""),
    ],
)
def test_a_bad_value_is_refused_by_its_flag(home, name, value):
    with pytest.raises(Refused, match=f"^{name}: expected"):
        settings_from(name, value)


@pytest.mark.parametrize(("text", "num_bytes"), [("1.5 GiB", 3 * 2**29), ("512m", 2**29), ("3000000", 3_000_000)])
def test_sizes_count_in_powers_of_1024(home, text, num_bytes):
    assert settings_from("--memory-limit", text).memory_limit == num_bytes


def test_a_bad_key_is_not_echoed(home):
    with pytest.raises(Refused) as refusal:
        settings_from("--api-key", "my secret")
    assert "secret" not in str(refusal.value)


def test_a_key_file_in_a_higher_layer_replaces_a_key_in_a_lower_one(home):
    (home / "settings.toml").write_text('api_key = "old"')
    (home / "key").write_text("new\n")
    assert settings_from("--api-key-file", str(home / "key")).read_key() == "new"


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.168.1.2", "mac.local"])
def test_any_address_but_loopback_needs_a_key(host):
    with pytest.raises(Refused, match="needs a key"):
        Settings(host=host).require_key_off_loopback()
    Settings(host=host, api_key="k").require_key_off_loopback()


@pytest.mark.parametrize(("host", "url"), [("localhost", "http://localhost:8000"), ("[::1]", "http://[::1]:8000")])
def test_loopback_needs_no_key(home, host, url):
    settings = settings_from("--host", host)
    settings.require_key_off_loopback()
    assert settings.base_url == url


def test_a_spelt_value_reads_back_the_same(home):
    values = {"kv_bits": None, "quantize_drafter": None, "wire": False, "rows": (8, 16), "allowed_hosts": ()}
    values |= {"memory_limit": 1000, "disk_cache": 0, "drain_timeout": 0.25, "hang_timeout": 60.0}
    words = [word for name, value in values.items() for word in (flag(name), spell(name, value))]
    assert settings_from(*words) == Settings(**values)


def test_a_misspelt_variable_gets_a_warning():
    assert stray_variables({"KAPITSAD_PROT": "1", "KAPITSAD_HOME": "x", "PATH": ""}) == [
        "KAPITSAD_PROT is not a setting; did you mean KAPITSAD_PORT?"
    ]


def test_the_manual_lists_exactly_the_settings():
    manual = (Path(__file__).parents[3] / "docs" / "settings.md").read_text()
    assert set(re.findall(r"^\| `(--[a-z-]+)`", manual, re.MULTILINE)) == set(map(flag, FIELDS))
