"""The `seqloom` program. It owns its process, so it may do what a library must not."""

import gc
import os
import sys

from seqloom.cli.main import main


def start() -> None:
    """Run the command line."""
    if sys.argv[1:2] == ["build"] and any(word.startswith("--tokenizer") for word in sys.argv):
        _import_transformers_without_torch()
    try:
        main()
    finally:
        gc.freeze()  # or else the exit would visit every object of every import


def _import_transformers_without_torch() -> None:
    """AutoTokenizer imports torch if transformers has seen it, and a build has no use for it."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # "PyTorch was not found"
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        import transformers  # noqa: F401
    finally:
        del sys.modules["torch"]
