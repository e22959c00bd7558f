"""Real daemons, started as the release's users start them, in a home that the release left behind."""

import contextlib
import dataclasses
import json
import os
import plistlib
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from kapitsad.commands import doctor
from kapitsad.kernels.backend import prepare
from tests.release import surface
from tests.release.surface import FIXTURES
from tests.serving import KAPITSAD, Daemon, clean_environment, free_port, serving

RECORDED = json.loads((FIXTURES / "recorded.json").read_text())
MODELS = ("attention", "hybrid")
THIS_CHECKOUT = {"PYTHONPATH": str(Path(__file__).parents[2])}


def released_home(user_folder):
    surface.copy_models(user_folder / "models")
    home, stored = user_folder / "home", FIXTURES / "stored"
    for name in ("budgets", "kernels", "logs"):
        (home / name).mkdir(parents=True)
    shutil.copy(stored / "settings.toml", home)
    shutil.copy(stored / "checks.json", home / "kernels")
    for model in MODELS:
        budget, cache = surface.stored_names(model, RECORDED[model]["fingerprints"], prepare())
        shutil.copy(stored / model / "budget.json", home / budget)
        shutil.copytree(stored / model, home / cache, ignore=shutil.ignore_patterns("budget.json"))
    return home


def by_script(home):
    script = [Path(sys.executable).with_name("kapitsad")]
    return serving(home.parent / "models" / "attention", home=home, env=THIS_CHECKOUT, command=script)


@contextlib.contextmanager
def by_plist(home):
    """As launchd would: from /, and with no setting but the plist's."""
    text = (FIXTURES / "local.kapitsad.plist").read_text().replace("8123", str(free_port()))
    text = text.replace("/Users/YOU/python", sys.executable).replace("/Users/YOU", str(home.parent))
    plist = plistlib.loads(text.encode())
    prefixes = ("KAPITSAD_DEVICE", "MLX_", "CUDA_", "LD_")  # so that it computes as this process does
    backend = {name: value for name, value in os.environ.items() if name.startswith(prefixes)}
    environment = plist["EnvironmentVariables"] | THIS_CHECKOUT | backend
    (log := home / "logs" / "kapitsad.log").touch()
    with subprocess.Popen(plist["ProgramArguments"], env=environment, cwd="/") as process:
        try:
            daemon = Daemon(process, home, log)
            daemon.url = daemon.wait_for("ready")["url"]
            yield daemon
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """By model, all that one life of its daemon showed."""
    home, seen = released_home(tmp_path_factory.mktemp("user")), {}
    for model, start in zip(MODELS, (by_script, by_plist), strict=True):
        with start(home) as daemon, surface.client_of(daemon.url) as client:
            seen[model] = {
                "calibration": surface.calibration(client),
                "reply": surface.chat(client, RECORDED["follow_up"]),
                "routes": surface.routes(client),
                "metrics": surface.metrics(client),
                "context_tokens": client.get("/v1/models/any").json()["context_length"],
                "status_without_key": httpx.get(f"{daemon.url}/v1/models").status_code,
            }
        seen[model]["exit_status"] = daemon.process.returncode
    return seen


@pytest.mark.parametrize("part", ["routes", "metrics"])
def test_nothing_that_the_release_served_is_missing(seen, part):
    assert sorted(set((FIXTURES / f"{part}.txt").read_text().splitlines()) - seen["hybrid"][part]) == []


@pytest.mark.parametrize("model", MODELS)
def test_a_stored_prefix_is_a_hit_and_gives_the_releases_reply(seen, model):
    reply, expected = seen[model]["reply"], RECORDED[model]["reply"]
    assert reply["cached_tokens"] == expected["cached_tokens"]
    assert reply["tokens"] == expected["tokens"]
    assert reply["logprobs"] == pytest.approx(expected["logprobs"], abs=2e-3)


@pytest.mark.parametrize("model", MODELS)
def test_the_stored_calibration_is_used_before_any_request(seen, model):
    expected = RECORDED[model]["calibration"]
    assert {name: seen[model]["calibration"].get(name) for name in expected} == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize("model", MODELS)
def test_the_daemon_obeys_the_stored_settings_and_stops_cleanly(seen, model):
    assert [seen[model][name] for name in ("context_tokens", "status_without_key", "exit_status")] == [777, 401, 0]


def test_doctor_opens_every_stored_file(tmp_path):
    home = released_home(tmp_path)
    settings = {"KAPITSAD_MODEL": str(tmp_path / "models" / "attention"), "KAPITSAD_PORT": str(free_port())}
    environment = clean_environment(home, HOME=str(tmp_path), **settings)
    done = subprocess.run([*KAPITSAD, "doctor"], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("calibration records") == len(MODELS)


def test_doctor_on_a_gpu_opens_the_kernel_checks(tmp_path, monkeypatch):
    """On a CPU, it has no reason to."""
    monkeypatch.setenv("KAPITSAD_HOME", str(released_home(tmp_path)))
    monkeypatch.setattr(doctor, "start_mlx", lambda: dataclasses.replace(prepare(), kind="metal"))
    levels = [finding.level for finding in doctor.Doctor().kernels()]
    assert levels
    assert "FAIL" not in levels
