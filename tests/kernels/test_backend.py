"""What MLX finds as it starts. A Mac and a GPU are stand-ins here."""

import os
import sys

import mlx.core as mx
import pytest

from kapitsad.kernels import backend

BUFFER_LIMITS = ("MLX_MAX_MB_PER_BUFFER", "MLX_MAX_OPS_PER_BUFFER")


@pytest.fixture
def prepare(monkeypatch):
    """Starts a machine with a GPU afresh, with only these variables."""
    devices = [mx.Device(mx.gpu)]
    monkeypatch.setattr(mx, "default_device", lambda: devices[-1])
    monkeypatch.setattr(mx, "set_default_device", devices.append)
    monkeypatch.setattr(mx, "disable_compile", lambda: None)

    def start(platform, **variables):
        monkeypatch.setattr(os, "environ", variables)
        monkeypatch.setattr(sys, "platform", platform)
        monkeypatch.setattr(mx.metal, "is_available", lambda: platform == "darwin")
        return backend.prepare.__wrapped__()

    return start


@pytest.mark.parametrize(
    ("platform", "variables", "kind", "limits"),
    [
        ("darwin", {}, "metal", ["2000", "1000"]),
        ("darwin", {"MLX_MAX_MB_PER_BUFFER": "64"}, "metal", ["64", "1000"]),
        ("linux", {}, "cuda", [None, None]),
    ],
)
def test_only_metal_gets_long_command_buffers_and_the_users_own_limit_stays(prepare, platform, variables, kind, limits):
    assert prepare(platform, **variables).kind == kind
    assert [os.environ.get(name) for name in BUFFER_LIMITS] == limits


def test_a_mac_can_be_kept_to_its_cpu(prepare):
    assert prepare("darwin", KAPITSAD_DEVICE="cpu").kind == "cpu"
    assert not backend.is_on_gpu()
