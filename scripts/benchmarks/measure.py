"""Time and peak memory of a block of code, for the benchmarks. On a CPU, memory is measured only under Linux."""

import ctypes
import gc
import math
import multiprocessing
import os
import re
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

STATUS = Path("/proc/self/status")


@dataclass
class Cost:
    seconds: float = math.nan
    megabytes: float = math.nan  # the peak, above what was held at the start


@contextmanager
def measured(device="cpu"):
    cost, on_gpu = Cost(), torch.device(device).type == "cuda"
    gc.collect()
    if on_gpu:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    elif STATUS.exists():
        ctypes.CDLL(None).malloc_trim(0)  # so that memory freed earlier cannot be used again unseen
        STATUS.with_name("clear_refs").write_text("5")  # which resets the peak
    before, start = _peak(on_gpu), time.perf_counter()
    yield cost
    if on_gpu:
        torch.cuda.synchronize()
    cost.seconds, cost.megabytes = time.perf_counter() - start, _peak(on_gpu) - before


def least_seconds(work, repeats=5, device="cpu"):
    return least_seconds_in_turn([work], repeats + 1, device)[0]


def least_seconds_in_turn(works, rounds, device="cpu"):
    """They take turns, so that a slow spell of the machine falls on all alike."""
    least = [math.inf] * len(works)
    for _ in range(rounds):
        for index, work in enumerate(works):
            start = time.perf_counter()
            work()
            if device == "cuda":
                torch.cuda.synchronize()
            least[index] = min(least[index], time.perf_counter() - start)
    return least


def typical_seconds_in_turn(works, seconds, device="cpu"):
    """The median time of a call of each. They take turns in bursts of about 10 ms, five at least, as in a loop."""
    calls = math.ceil(0.01 / max(least_seconds_in_turn(works, 2, device)))
    bursts = [lambda work=work: [work() is None for _ in range(calls)] for work in works]
    times, deadline = [], time.perf_counter() + seconds
    while len(times) < 5 or time.perf_counter() < deadline:
        times.append(least_seconds_in_turn(bursts, 1, device))
    return [statistics.median(own) / calls for own in zip(*times, strict=True)]


def timed(work, patience=2.0):
    """The least seconds among as many runs as fit into `patience` seconds; one run at least."""
    times = []
    while sum(times) < patience:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def command_cost(words, folder):
    """The time and the peak memory of a manyheads command, as text."""
    start, command = time.perf_counter(), [sys.executable, "-m", "manyheads", *words.split()]
    _, status, usage = os.wait4(subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL).pid, 0)
    assert status == 0
    return f"{time.perf_counter() - start:.0f} s", f"{usage.ru_maxrss / 2**20:.2f} GiB"


def print_row(*cells, header=False):
    print("| " + " | ".join(map(str, cells)) + " |" + ("\n|" + "---|" * len(cells)) * header, flush=True)


def _peak(on_gpu):
    if on_gpu:
        return torch.cuda.max_memory_allocated() / 2**20
    return int(re.search(r"VmHWM:\s*(\d+)", STATUS.read_text())[1]) / 1024 if STATUS.exists() else math.nan
