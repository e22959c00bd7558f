"""What a pass costs on this CPU, without the engine: python -m tests.kernels.cpu.benchmarks.pass_cost FOLDER"""

import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from kapitsad.kernels.backend import prepare
from kapitsad.kernels.cpu.cores import usable_cores


def median_ms(work, repeats):
    times_ms = []
    for _ in range(repeats):
        started_s = time.perf_counter()
        work()
        times_ms.append((time.perf_counter() - started_s) * 1e3)
    return statistics.median(times_ms)


def main(folder):
    prepare()
    import mlx.core as mx

    from kapitsad.kernels.targets.base import Rows
    from kapitsad.kernels.targets.load import load_target

    target = load_target(folder)

    def run(state, num_rows, num_logit_rows, is_prefill=False):
        rows = Rows(state, range(-1, num_rows - 1), num_logit_rows, is_prefill)
        logits = target.forward(mx.arange(100, 100 + num_rows), [rows]).logits
        mx.eval([] if logits is None else target.choices.shortlist(logits, 1), state.arrays())

    run(short := target.new_state(), 100, 1, True)
    for rows in (1, 4, 8, 32):
        print(f"{rows} rows after 100 tokens: {median_ms(lambda rows=rows: run(short, rows, rows), 20):.1f} ms")
    long = target.new_state()
    prompt_ms = median_ms(lambda: [run(long, 500, int(part == 3), True) for part in range(4)], 1)
    print(f"a prompt of 2,000 tokens: {2e6 / prompt_ms:.0f} tok/s")

    shares = np.array_split(np.ones(target.footprint.weights_bytes // 8, np.int64), usable_cores())
    with ThreadPoolExecutor(len(shares)) as threads:
        read_ms = median_ms(lambda: list(threads.map(np.bitwise_or.reduce, shares)), 15)
    print(f"reading as many bytes as the weights hold: {read_ms:.1f} ms")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
