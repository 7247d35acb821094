import subprocess
import sys

import seqloom as sl


def test_the_program_builds_without_importing_torch(tmp_path, hub_tokenizer):
    tokenizer = hub_tokenizer("openai-community/gpt2")
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    (tmp_path / "a.txt").write_text("Warp and weft.\n")
    program = "from seqloom.cli.start import start; start()"
    arguments = ["build", "a.txt", "a.loom", "--tokenizer", "tokenizer"]
    command = [sys.executable, "-X", "importtime", "-c", program, *arguments]
    imports = subprocess.run(
        command, cwd=tmp_path, check=True, capture_output=True, text=True
    ).stderr
    assert " transformers\n" in imports
    assert " torch._C\n" not in imports
    assert sl.Store(tmp_path / "a.loom")["text"][0].tolist() == tokenizer.encode("Warp and weft.")


def test_a_warning_is_one_line():
    program = "from seqloom.cli import start as s; s.main = lambda: s.warnings.warn('a'); s.start()"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stderr == "seqloom: warning: a\n"
