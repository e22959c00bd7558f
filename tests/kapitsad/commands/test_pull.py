"""Downloads, against a hub on loopback."""

import contextlib
import json
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from huggingface_hub import constants

from kapitsad.errors import Refused
from kapitsad.models import catalogue, hub, pulled
from kapitsad.models.hub import Repo
from tests.serving import KAPITSAD, wait_until

MODEL = {"config.json": b"{}", "tokenizer.json": b"[1]", "model.safetensors": b"old weights"}


def partial_files(mock_hub):
    return list(mock_hub.cache.rglob("*.incomplete"))


@contextlib.contextmanager
def stalled(mock_hub, name, *words, fetched=()):
    """A command in the middle of one file's download, with the files in `fetched` done."""
    mock_hub.stalled_name = name
    with subprocess.Popen([*KAPITSAD, *words], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            snapshot = mock_hub.cache / "models--a--model" / "snapshots" / mock_hub.heads["a/model"]
            wait_until(lambda: partial_files(mock_hub) and all((snapshot / done).exists() for done in fetched))
            yield process
        finally:
            process.kill()


def test_pull_fetches_and_records_the_model_and_nothing_twice(kapitsad, mock_hub):
    modules = {"modules.json": b"[]", "1_Pooling/config.json": b"{ }", "2_Dense/model.safetensors": b"dense"}
    twins = ["onnx/model.onnx", "onnx/config.json", "openvino/a.json", "4bit/model.safetensors", "8/config.json"]
    twins += ["pytorch_model.bin", "2_Dense/pytorch_model.bin", "consolidated.safetensors", "modeling.py"]
    mock_hub.publish("a/model", MODEL | modules | dict.fromkeys(twins, b"twin"))
    assert kapitsad("pull", "a/model")[0] == 0
    [entry] = pulled.read()
    assert sorted(mock_hub.sent) == sorted(MODEL | modules)
    assert (entry.model, entry.drafter) == ("a/model", None)
    assert entry.files == {str(hub.find_cached(Repo("a/model"))): sorted(MODEL | modules)}
    assert json.loads(pulled.record_file().read_text())["version"] == 1


def test_an_update_keeps_the_drafter_that_was_named(kapitsad, mock_hub):
    mock_hub.publish("a/model", MODEL)
    assert kapitsad("pull", "a/model", "--drafter", "a/drafter")[0] == 1
    assert [(entry.model, entry.drafter) for entry in pulled.read()] == [("a/model", None)]
    mock_hub.publish("a/drafter", MODEL | {"model.safetensors": b"drafter"})
    assert kapitsad("pull", "a/model", "--drafter", "a/drafter")[0] == 0
    commit = mock_hub.publish("a/model", MODEL | {"model.safetensors": b"new"})
    assert kapitsad("pull", "a/model")[0] == 0
    [entry] = pulled.read()
    assert (entry.drafter, len(entry.files), hub.find_cached(Repo("a/model")).name) == ("a/drafter", 3, commit)


@pytest.mark.parametrize("status", [401, 503])
def test_pull_says_when_it_could_not_update(kapitsad, mock_hub, monkeypatch, status):
    commit = mock_hub.publish("a/model", MODEL)
    kapitsad("pull", "a/model")
    mock_hub.status = status
    code, output = kapitsad("pull", "a/model")
    assert code == 1 and "a/model could not be updated, and stays as it was" in output
    assert kapitsad("pull", f"a/model@{commit}")[0] == 0  # a commit cannot have changed
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "nothing was updated" in kapitsad("pull", "a/model")[1]


@pytest.mark.parametrize(("name", "cause"), [("a/other", "no such folder or repo"), ("a/model@v2", "no such revision")])
def test_what_cannot_be_pulled_is_not_recorded(kapitsad, mock_hub, name, cause):
    mock_hub.publish("a/model", MODEL)
    code, output = kapitsad("pull", name)
    assert (code, cause in output, pulled.read()) == (1, True, [])


def test_an_update_that_is_killed_leaves_the_old_model_to_serve_with_a_warning(kapitsad, mock_hub, monkeypatch):
    old = mock_hub.publish("a/model", MODEL)
    kapitsad("pull", "a/model")
    new = mock_hub.publish("a/model", MODEL | {"tokenizer.json": b"[1, 2]"})
    with stalled(mock_hub, "tokenizer.json", "pull", "a/model", fetched=["config.json", "model.safetensors"]):
        pass
    wait_until(lambda: not partial_files(mock_hub))

    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        found = catalogue.resolve("a/model", None, on_gpu=False)
    assert found.target_folder.name == old
    assert "was cut short" in found.warnings[0] and "kapitsad pull a/model" in found.warnings[0]

    mock_hub.resume.set()
    found = catalogue.resolve("a/model", None, on_gpu=False)
    assert (found.target_folder.name, found.warnings) == (new, ())


@pytest.mark.parametrize("words", [("pull", "a/model"), ("serve", "--model", "a/model", "--port", "0")])
def test_ctrl_c_ends_a_download_at_once_and_leaves_nothing_partial(mock_hub, words):
    mock_hub.publish("a/model", MODEL)
    with stalled(mock_hub, "tokenizer.json", *words, fetched=["config.json", "model.safetensors"]) as process:
        process.send_signal(signal.SIGINT)
        process.wait(30)  # the hub stalls for longer
    wait_until(lambda: not partial_files(mock_hub))
    assert (hub.find_cached(Repo("a/model")), pulled.read()) == (None, [])


def test_the_partial_file_of_a_download_in_progress_is_left_alone(kapitsad, mock_hub):
    other = mock_hub.publish("a/model", MODEL | {"model.safetensors": b"other", "config.json": b"{ }"})
    mock_hub.publish("a/model", MODEL | {"extra.json": b"slow"})
    with stalled(mock_hub, "extra.json", "pull", "a/model", fetched=MODEL) as process:
        assert kapitsad("pull", f"a/model@{other}")[0] == 0
        mock_hub.resume.set()
        assert process.wait(30) == 0


def test_writers_of_the_record_lose_none_of_each_others_entries(home):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(pulled.add, (pulled.Pulled(f"a/{n}", None, 0, {}) for n in range(24))))
    assert len(pulled.read()) == 24


@pytest.mark.parametrize("text", ["", "[]", '{"version": 2}', '{"version": 1, "models": [{"model": "a/b"}]}'])
def test_a_record_that_cannot_be_read_is_named_and_never_overwritten(home, text):
    pulled.record_file().write_text(text)
    with pytest.raises(Refused, match=r"pulled\.json"):
        pulled.add(pulled.Pulled("a/model", None, 0, {}))
    assert pulled.record_file().read_text() == text


def test_redirected_output_has_no_progress_bar(mock_hub):
    mock_hub.publish("a/model", MODEL)
    done = subprocess.run([*KAPITSAD, "pull", "a/model"], capture_output=True, check=True)
    assert done.stdout.startswith(b"a/model")
    assert b"\r" not in done.stdout + done.stderr
