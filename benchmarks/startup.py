"""Start-up, each in a fresh process: imports, the command line, and the first batch and token."""

import os
import statistics
import subprocess
import sys
import tempfile
import time

import pyarrow as pa

import seqloom as sl
from benchmarks.harness import print_setup
from benchmarks.synthetic import lognormal_lengths, random_lists

LOADER = "from seqloom import Causal, Loader, Masked, Store"
FIRST = "next(iter(Loader(Store('store'), {})))"
SAMPLER = "import numpy as np; from seqloom import Sampler"
# What is timed, after which imports.
FIRST_USES = {
    "first batch, batch_size": (LOADER, FIRST.format("Causal(), batch_size=32")),
    "first batch, packed": (
        LOADER,
        FIRST.format("Causal(max_length=2048), batch_size=8, pack=True"),
    ),
    "first batch, masked under max_tokens": (LOADER, FIRST.format("Masked(), max_tokens=16384")),
    "first token": (SAMPLER, "Sampler(top_k=50, top_p=0.9)(np.zeros(50_000, np.float32))"),
}


def seconds_of(imports: str, statement: str, folder: str, **variables: str) -> float:
    """Return the time of `statement` in a fresh process, after `imports`."""
    clock = "time.perf_counter()"
    code = f"import time; {imports}; start = {clock}; {statement}; print({clock} - start)"
    return float(
        subprocess.check_output(
            [sys.executable, "-c", code], cwd=folder, env=os.environ | variables
        )
    )


def command_seconds(folder: str, *arguments: str) -> float:
    """Return the time of a whole `seqloom` command, Python's own start included."""
    command = os.path.join(os.path.dirname(sys.executable), "seqloom")
    start = time.perf_counter()
    subprocess.run([command, *arguments], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


if __name__ == "__main__":
    print_setup()
    with tempfile.TemporaryDirectory() as folder:
        table = pa.table({"ids": random_lists(lognormal_lengths(10_000))})
        sl.build(table, f"{folder}/store", ids="ids", special_ids={"pad": 0, "mask": 1})
        runs = {
            "import seqloom": lambda: seconds_of("pass", "import seqloom", folder),
            "seqloom --help": lambda: command_seconds(folder, "--help"),
            "seqloom inspect": lambda: command_seconds(folder, "inspect", "store"),
        }
        for name, run in runs.items():
            print(f"  {name:40}{statistics.median(run() for _ in range(5)):8.3f} s")
        for name, (imports, statement) in FIRST_USES.items():
            with tempfile.TemporaryDirectory() as cache:
                cold, warm = (
                    seconds_of(imports, statement, folder, NUMBA_CACHE_DIR=cache) for _ in range(2)
                )
            print(f"  {name:40}{warm:8.3f} s warm {cold:6.2f} s cold", flush=True)
