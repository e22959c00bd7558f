import os
import threading
from pathlib import Path

import mlx.core as mx
import numba
import numpy as np
import pytest
from numba.core import caching

from kapitsad.kernels.cpu import jit
from kapitsad.kernels.cpu.cores import usable_cores
from kapitsad.kernels.cpu.memory import address
from kapitsad.kernels.cpu.pool import Pool, Step
from kapitsad.kernels.cpu.segments import KernelPass, read_pass
from kapitsad.kernels.cpu.shortlist import shortlist
from tests.serving import wait_until


def follow(arguments, item, scratch):
    """Each item adds to its own word what another item wrote in the step before."""
    a = read_pass(arguments, 0)
    a.angles[item] += a.positions[(item + 1) % a.segments] + 1


@pytest.mark.parametrize("num_items", [1, 2, 50])
def test_every_item_runs_once_and_only_after_the_last_step(pool, num_items):
    kernel, words = jit.compile_function(follow), np.zeros((41, num_items), np.int64)
    steps = [
        Step(kernel, num_items, KernelPass(num_items, address(words[i]), 0, address(words[i + 1]))) for i in range(40)
    ]
    for _ in range(50):
        words[:] = 0
        pool.run(steps)
        assert (words == np.arange(41)[:, None]).all()


def test_idle_threads_sleep_in_the_system_and_wake_for_work():
    before = set(threading.enumerate())
    pool = Pool(2)
    [thread] = set(threading.enumerate()) - before

    def status(name):
        lines = Path(f"/proc/self/task/{thread.native_id}/status").read_text().splitlines()
        return next(line.split()[1] for line in lines if line.startswith(name))

    for _ in range(3):
        wait_until(lambda: status("State") == "S")
        num_sleeps = status("voluntary")
        shortlist(pool, mx.zeros((4, 100)), 1)
        wait_until(lambda: status("voluntary") != num_sleeps)  # noqa: B023


def test_a_kernel_is_compiled_once_and_still_compiles_where_nothing_can_be_written(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    assert [jit.compile_function(follow).cache_hits for _ in range(2)] == [0, 1]

    def refuse(locator):
        raise PermissionError

    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", refuse)
    assert jit.compile_function(follow).address
    assert "without a cache" in caplog.text


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        (None, {}, 8),
        ("0::/a/b", {"a/b/cpu.max": "max 100000"}, 8),
        ("0::/a/b", {"a/b/cpu.max": "600000 100000", "a/cpu.max": "250000 100000"}, 2),
        ("0::/seen/from/outside", {"cpu.max": "50000 100000"}, 1),
        ("3:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "300", "cpu,cpuacct/cpu.cfs_period_us": "100"}, 3),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 8),
        (None, {f"../../devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 4}" for n in range(8)}, 4),
    ],
)
def test_the_default_thread_count_respects_the_mask_and_any_quota(tmp_path, monkeypatch, groups, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    files = {os.path.normpath(f"sys/fs/cgroup/{name}"): text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(tmp_path) == expected
