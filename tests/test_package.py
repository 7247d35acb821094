import subprocess
import sys

import seqloom as sl


def modules_after(code):
    script = f"import sys; {code}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


def test_importing_loads_no_library():
    assert not modules_after("import seqloom.cli.start") & {"numpy", "numba", "pyarrow", "torch"}


def test_the_planner_needs_no_torch():
    code = "import seqloom as sl; list(sl.BatchSampler(lengths=[1, 2], max_tokens=4))"
    assert not modules_after(code) & {"torch", "transformers"}


def test_every_public_name_loads_and_has_a_docstring():
    for module in (sl, sl.hf):
        assert all(getattr(module, name).__doc__ for name in module.__all__)


def test_kernels_run_where_no_cache_can_be_written():
    from seqloom.compiled import kernel

    names = {}
    exec("def double(x): return 2 * x", names)  # Numba finds no folder for a function with no file
    assert kernel(names["double"])(4) == 8
