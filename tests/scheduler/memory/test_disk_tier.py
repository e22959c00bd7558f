import errno
import os
import random
import signal
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from kapitsad.kernels.targets.load import TargetOptions, load_target
from kapitsad.scheduler.memory.disk_store import DiskStore
from kapitsad.scheduler.memory.prefix import Prefix, Turn
from tests.checkpoints import save_tiny
from tests.fakes import limit_for, read, request, running, until


@pytest.fixture(scope="module", params=["qwen3", "qwen3_5"])
def load(request, tmp_path_factory):
    folder = save_tiny(tmp_path_factory.mktemp("model"), request.param)
    return lambda: load_target(folder, TargetOptions(dtype="float32"))


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache" / "model"


def turn(length, seed=0):
    return request([*random.Random(seed).choices(range(256), k=length), 300, 301], 6, boundaries=(40, length))


async def one_life(load, folder, one_request, **config):
    async with running(load, disk_cache_folder=folder, **config) as engine:
        reply = engine.submit(one_request)
        return await read(reply), reply.stats.cached_tokens


async def test_a_conversation_survives_a_restart_as_one_private_file(load, folder):
    await one_life(load, folder, turn(400))
    assert await one_life(load, folder, turn(420)) == ((await one_life(load, None, turn(420)))[0], 400)
    (path,) = folder.iterdir()
    assert (path.stat().st_mode & 0o777, folder.stat().st_mode & 0o777) == (0o600, 0o700)


async def test_a_reply_cut_short_by_the_shutdown_is_saved_too(load, folder):
    async with running(load, disk_cache_folder=folder) as engine:
        reply = engine.submit(replace(turn(400), max_tokens=5000))
        await until(lambda: reply.stats.completion_tokens)
    assert reply.outcome == "error"
    assert (await one_life(load, folder, turn(420)))[1] == 400


async def test_a_conversation_that_fills_the_memory_limit_is_loaded(load, folder):
    limit_bytes = limit_for(load, sequences=1, tokens=1900)
    await one_life(load, folder, turn(1500), memory_limit_bytes=limit_bytes)
    assert (await one_life(load, folder, turn(1510), memory_limit_bytes=limit_bytes))[1] == 1500


async def test_a_long_file_is_not_read_for_a_small_part_of_it(load, folder):
    await one_life(load, folder, replace(turn(1200), boundaries=(130, 1200)))
    assert (await one_life(load, folder, turn(131)))[1] == 0


async def test_a_resting_conversation_is_written_while_the_engine_serves(load, folder):
    async with running(load, disk_cache_folder=folder, disk_idle_s=0) as engine:
        await read(engine.submit(turn(300)))
        await until(lambda: engine.gauges().disk_cache_bytes)
        assert engine.gauges().disk_cache_bytes == sum(path.stat().st_size for path in folder.iterdir())


@pytest.mark.parametrize("damage", ["flipped", "truncated", "emptied"])
async def test_a_damaged_entry_costs_only_a_miss(load, folder, damage):
    expected, _ = await one_life(load, folder, turn(300))
    (path,) = folder.iterdir()
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes({"flipped": data, "truncated": data[:-100], "emptied": b""}[damage])
    assert await one_life(load, folder, turn(300)) == (expected, 0)


async def test_a_full_disk_costs_only_a_miss(load, folder, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    expected, _ = await one_life(load, folder, turn(300))
    assert not list(folder.iterdir())
    assert await one_life(load, folder, turn(300)) == (expected, 0)


def entry(token):
    return Prefix(np.full(300, token, np.int32), None, Turn(299, 299)), {"keys": np.zeros(10_000, np.float32)}


def test_the_cap_covers_every_models_folder_and_spares_the_recently_used(folder):
    stores = [DiskStore(folder.parent / name, 100_000) for name in "aab"]
    paths = [store.write(*entry(token)) for token, store in enumerate(stores)]
    for age, path in enumerate(paths):
        os.utime(path, (age, age))
    stores[0].read(paths[0])
    assert set(stores[0].trim()) == set(folder.parent.glob("*/*")) == {paths[0], paths[2]}


KILLED_WRITER = """
import os, signal, sys, numpy as np
from pathlib import Path
from kapitsad.scheduler.memory.disk_store import DiskStore
from kapitsad.scheduler.memory.prefix import Prefix, Turn

class Fatal:
    nbytes = 0
    def __array__(self, *_, **__):
        os.kill(os.getpid(), signal.SIGKILL)

prefix = Prefix(np.full(300, 1, np.int32), None, Turn(299, 299))
DiskStore(Path(sys.argv[1]), 10**9).write(prefix, {"keys": np.ones(10**6), "values": Fatal()})
"""


def test_kill_9_during_a_write_leaves_the_earlier_entry_whole(folder):
    store = DiskStore(folder, 10**9)
    path = store.write(*entry(1))
    assert subprocess.run([sys.executable, "-c", KILLED_WRITER, folder]).returncode == -signal.SIGKILL
    assert len(list(folder.iterdir())) == 2
    assert list(store.scan()) == list(folder.iterdir()) == [path]
    np.testing.assert_array_equal(store.read(path)["keys"], entry(1)[1]["keys"])


def test_a_later_releases_file_is_neither_read_nor_deleted(folder):
    folder.mkdir(parents=True)
    with (folder / "a.prefix").open("wb") as file:
        np.savez(file, version=2)
    assert not DiskStore(folder, 10**9).scan()
    assert (folder / "a.prefix").exists()
