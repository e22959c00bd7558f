"""Threads that run a list of steps together, without the GIL. A step starts when every item of the last one is done.

Each thread begins with its own run of a step's items, so that it reads memory in order, and then takes what the others
have not reached. No step waits for a thread that holds none of its items. Between lists the threads sleep.
"""

import ctypes
import functools
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from kapitsad.kernels.cpu.jit import (
    Longs,
    compile_function,
    encode,
    floats_at,
    helper,
    intrinsic,
    longs_at,
    reader,
    shifted,
)
from kapitsad.kernels.cpu.memory import address, aligned_floats
from kapitsad.kernels.cpu.vectors import INT, emit_call

SCRATCH_FLOATS = 1 << 16
_SPINS_BEFORE_YIELDING = 2000
_YIELDS_BEFORE_SLEEPING = 1000
"""A few hundred microseconds, which bridges the host's work between two lists of one pass."""

# The words that the threads share. Those that change often have a cache line each.
_OPEN_LIST, _STEPS, _NUM_STEPS, _COUNTERS, _NUM_THREADS = range(5)
_NUM_INSIDE, _NUM_ASLEEP, _SEMAPHORE, _NUM_SHARED_WORDS = 16, 32, 48, 64
_LINE_WORDS = 8


class Step(NamedTuple):
    kernel: Any
    num_items: int
    arguments: Any


class _Entry(NamedTuple):
    kernel: int
    num_items: int
    arguments: int


class Steps:
    """A list that is ready to run, any number of times. The memory that its arguments point to must outlive it."""

    def __init__(self, steps: Sequence[Step]) -> None:
        records = [encode(step.arguments) for step in steps]
        self._arguments = np.frombuffer(b"".join(records), np.int64)
        entries: list[int] = []
        at = address(self._arguments)
        for step, record in zip(steps, records, strict=True):
            entries += step.kernel.address, step.num_items, at
            at += len(record)
        self._entries = np.array(entries, np.int64)
        self.address, self.count = address(self._entries), len(steps)


class Pool:
    def __init__(self, num_threads: int) -> None:
        """The thread that calls `run` is one of them."""
        self.num_threads = num_threads
        self._shared = aligned_floats(2 * _NUM_SHARED_WORDS).view(np.int64)
        self._shared[:] = 0
        self._shared[_NUM_THREADS] = num_threads
        self._address, self._lock, self._num_lists = address(self._shared), threading.Lock(), 0
        ctypes.CDLL(None).sem_init(ctypes.c_void_p(self._address + 8 * _SEMAPHORE), 0, 0)
        self._scratch = [aligned_floats(SCRATCH_FLOATS) for _ in range(num_threads)]
        self._own_scratch = address(self._scratch[0])
        self._take_part = _compiled().ctypes
        for thread in range(1, num_threads):
            threading.Thread(target=self._serve, args=(thread,), name=f"kernels-{thread}", daemon=True).start()

    def run(self, steps: Steps | Sequence[Step]) -> None:
        steps = steps if isinstance(steps, Steps) else Steps(steps)
        # For each step: how many items are done, then how many have been taken from each thread's run.
        counters = np.zeros((1 + self.num_threads, steps.count + _LINE_WORDS), np.int64)
        with self._lock:
            self._num_lists += 1
            self._shared[_STEPS : _COUNTERS + 1] = steps.address, steps.count, address(counters)
            self._take_part(self._address, 0, self._own_scratch, self._num_lists)

    def _serve(self, thread: int) -> None:
        self._take_part(self._address, thread, address(self._scratch[thread]), 0)


@functools.cache
def shared_pool(num_threads: int) -> Pool:
    """Its threads last as long as the process, so a target and its drafter use the same ones."""
    return Pool(num_threads)


@intrinsic
def _peek(typing: Any, words: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load_atomic(builder.gep(values[0], [values[1]]), "seq_cst", 8)

    return types.int64(words, types.int64), emit


def _atomic(operation: str) -> Any:
    """The function returns what the word held before."""

    def define(typing: Any, words: Any, index: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.atomic_rmw(operation, builder.gep(values[0], [values[1]]), values[2], "seq_cst")

        return types.int64(words, types.int64, types.int64), emit

    return intrinsic(define)


@intrinsic
def _call(typing: Any, kernel: Any, arguments: Any, item: Any, scratch: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in values[1:]])
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), values[1:])

    return types.void(types.int64, types.int64, types.int64, scratch), emit


@intrinsic
def _yield(typing: Any) -> Any:
    return types.int32(), lambda context, builder, *_: emit_call(builder, "sched_yield", INT)


_add, _swap, _read_entry = _atomic("add"), _atomic("xchg"), reader(_Entry)
_sleep, _wake = (
    types.ExternalFunction(name, types.int32(types.CPointer(types.int64))) for name in ("sem_wait", "sem_post")
)


@helper
def _wait_for(words: Longs, index: int, value: int) -> None:
    num_spins = 0
    while _peek(words, index) != value:
        num_spins += 1
        if num_spins > _SPINS_BEFORE_YIELDING:  # the thread that is awaited may need this very core
            _yield()


@helper
def _work(shared: Longs, thread: int, scratch: int) -> None:
    num_threads, counters = shared[_NUM_THREADS], longs_at(shared[_COUNTERS])
    for step in range(shared[_NUM_STEPS]):
        entry, num_done = _read_entry(shared[_STEPS], step), 0
        num_runs = min(num_threads, entry.num_items)
        for turn in range(num_runs if thread < num_runs else 0):
            run = (thread + turn) % num_runs
            first, end = entry.num_items * run // num_runs, entry.num_items * (run + 1) // num_runs
            taken = (1 + run) * (shared[_NUM_STEPS] + _LINE_WORDS) + step
            while first + _peek(counters, taken) < end:
                item = first + _add(counters, taken, 1)
                if item < end:
                    _call(entry.kernel, entry.arguments, item, floats_at(scratch))
                    num_done += 1
        if num_done:
            _add(counters, step, num_done)
        _wait_for(counters, step, entry.num_items)


def _take_part(shared_at: int, thread: int, scratch: int, number: int) -> None:
    """Thread 0 opens the list of this number and returns once it is done. The others never return."""
    shared = longs_at(shared_at)
    if thread == 0:
        _swap(shared, _OPEN_LIST, number)
        for _ in range(_swap(shared, _NUM_ASLEEP, 0)):
            _wake(shifted(shared, _SEMAPHORE))
        _work(shared, thread, scratch)
        _swap(shared, _OPEN_LIST, 0)
        _wait_for(shared, _NUM_INSIDE, 0)
        return
    num_yields = 0
    while shared[_NUM_THREADS]:  # always true, but Numba cannot compile a loop that has no way out
        opened = _peek(shared, _OPEN_LIST)
        if opened > number:
            _add(shared, _NUM_INSIDE, 1)
            if _peek(shared, _OPEN_LIST) == opened:  # otherwise it has closed, and its memory may be gone
                _work(shared, thread, scratch)
            _add(shared, _NUM_INSIDE, -1)
            number, num_yields = opened, 0
        elif num_yields < _YIELDS_BEFORE_SLEEPING:
            num_yields += 1
            _yield()
        else:
            _add(shared, _NUM_ASLEEP, 1)
            if _peek(shared, _OPEN_LIST) <= number:  # if one has just opened, the count only causes a needless waking
                _sleep(shifted(shared, _SEMAPHORE))
            num_yields = 0


@functools.cache
def _compiled() -> Any:
    return compile_function(_take_part, types.void(*[types.int64] * 4))
