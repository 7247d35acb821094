"""Runs seqloom and its peers in turn, checks that they agree, and prints the ratios."""

import os
import platform
import statistics
import time
from collections.abc import Callable, Mapping
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from seqloom.threads import core_count

# Corpora and other inputs that are slow to make stay here between runs.
CACHE = Path(os.environ.get("SEQLOOM_BENCHMARK_CACHE", Path.home() / ".cache/seqloom-benchmarks"))


def print_setup(*packages: str) -> None:
    """Print the hardware, and the versions of seqloom's stack and of `packages`."""
    cpu_info = Path("/proc/cpuinfo")
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    models = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    print(f"{models[0] if models else platform.processor()}, {core_count()} cores")
    versions = [f"Python {platform.python_version()}"]
    for package in ("seqloom", "numpy", "numba", "torch", *packages):
        try:
            versions.append(f"{package} {version(package)}")
        except PackageNotFoundError:
            versions.append(f"{package} absent")
    print(", ".join(versions), flush=True)


def compare(
    title: str,
    runs: Mapping[str, Callable[[], Any]],
    *,
    agree: Callable[[dict[str, Any]], bool],
    work: float | Mapping[str, float] | None = None,
    unit: str = "",
    rounds: int = 5,
    round_seconds: float = 0.05,
) -> dict[str, float]:
    """Time each of `runs`, and print how many times faster the first is than each other.

    One untimed call each warms caches, and `agree` must accept those calls' results, by name.
    Then the runs take turns for `rounds` rounds, so that noise falls on all alike. `work` is what
    one call does, in `unit`: one amount for all, or one for each run.
    Returns each run's median seconds a call.
    """
    if not agree({name: run() for name, run in runs.items()}):
        raise SystemExit(f"{title}: the results differ, so nothing was timed.")
    samples: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            samples[name].append(_seconds_a_call(run, round_seconds))
    seconds = {name: statistics.median(times) for name, times in samples.items()}

    print(f"\n{title}")
    amounts = work if isinstance(work, Mapping) else dict.fromkeys(runs, work or 1.0)
    rates = {name: amounts[name] / seconds[name] for name in runs}
    ours = next(iter(runs))
    for name in runs:
        rate = f"{rates[name]:12,.2f} {unit}/s" if work else ""
        ratio = "" if name == ours else f"   {ours} is {rates[ours] / rates[name]:,.2f}x as fast"
        print(f"  {name:44}{_duration(seconds[name]):>12}{rate}{ratio}", flush=True)
    return seconds


def _seconds_a_call(run: Callable[[], Any], least_seconds: float) -> float:
    calls, start = 0, time.perf_counter()
    while True:
        burst = calls or 1  # doubling keeps the clock's own cost out of short calls
        for _ in range(burst):
            run()
        calls += burst
        if (elapsed := time.perf_counter() - start) >= least_seconds:
            return elapsed / calls


def _duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:,.2f} s"
    return f"{seconds * 1e3:,.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:,.2f} µs"
