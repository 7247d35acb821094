"""The large corpus: the reStructuredText of Debian's Linux and Python manuals, as JSONL.

Repeating a small corpus would flatter every tokenizer that caches words.
"""

import json
import subprocess
import tempfile
from pathlib import Path

from benchmarks.harness import CACHE

PACKAGES = ("linux-doc-6.1", "python3.11-doc")
PARAGRAPHS_A_ROW = 8


def corpus_path() -> Path:
    """Return the corpus file, with one "text" a row. The first call needs Debian's apt-get."""
    path = CACHE / "corpus.jsonl"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as scratch:
            subprocess.run(["apt-get", "download", *PACKAGES], cwd=scratch, check=True)
            for package in Path(scratch).glob("*.deb"):
                subprocess.run(["dpkg", "-x", package, scratch], check=True)
            manuals = sorted(Path(scratch).glob("**/_sources/**/*.txt"))
            path.write_text("".join(map(_rows, manuals)), encoding="utf-8")
    return path


def corpus_texts() -> list[str]:
    """Return the corpus's rows."""
    with corpus_path().open(encoding="utf-8") as lines:
        return [json.loads(line)["text"] for line in lines]


def _rows(manual: Path) -> str:
    paragraphs = [part for part in manual.read_text("utf-8").split("\n\n") if part.strip()]
    starts = range(0, len(paragraphs), PARAGRAPHS_A_ROW)
    texts = ("\n\n".join(paragraphs[start : start + PARAGRAPHS_A_ROW]) for start in starts)
    return "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts)
