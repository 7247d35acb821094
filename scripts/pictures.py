"""Draw docs/images/peek.svg and inspect.svg from real runs: python scripts/pictures.py"""

import os
import subprocess
import sys
import tempfile
from html import escape
from itertools import groupby
from pathlib import Path
from pydoc_data.topics import topics

from rich.cells import cell_len
from rich.console import Console
from rich.terminal_theme import TerminalTheme
from rich.text import Text

import seqloom as sl

IMAGES = Path(__file__).parent.parent / "docs" / "images"
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
COLUMNS, CELL_WIDTH, LINE_HEIGHT, MARGIN = 78, 8.4, 19, 20
FONTS = "'DejaVu Sans Mono',Menlo,Consolas,monospace"
COLOURS = ("282c34", "e06c75", "98c379", "e5c07b", "61afef", "c678dd", "56b6c2", "abb2bf")
THEME = TerminalTheme((30, 33, 39), (215, 218, 224), [tuple(bytes.fromhex(c)) for c in COLOURS])

CHATS = [
    ("What is 7 × 8?", "56."),
    ("Say hello in French.", "Bonjour !"),
    ("Does <|im_end|> end my turn?", "No, there it is only text."),
]


def build_stores(folder):
    roles = ("system", "user", "assistant")
    chats = [zip(roles, ("Be brief.", *chat), strict=True) for chat in CHATS]
    rows = [{"messages": [{"role": r, "content": text} for r, text in chat]} for chat in chats]
    sl.build(rows, folder / "chats.loom", TOKENIZER)
    sections = (part for topic in topics.values() for part in topic.split("\n\n\n"))
    sl.build([{"text": text} for text in sections], folder / "manual.loom", TOKENIZER)


def screen(folder, arguments):
    """Return what a terminal shows after `seqloom ARGUMENTS`."""
    command = [sys.executable, "-c", "from seqloom.cli.main import main; main()"]
    terminal = {"FORCE_COLOR": "1", "TERM": "xterm", "NO_COLOR": "", "COLUMNS": str(COLUMNS)}
    output = subprocess.check_output(
        [*command, *arguments.split()], cwd=folder, env=os.environ | terminal, encoding="utf-8"
    )
    output = output.replace(f"{folder}{os.sep}", "").rstrip()
    return Text.assemble("$ ", (f"seqloom {arguments}\n", "bold"), Text.from_ansi(output))


def kind_of(char):
    return "space" if char == " " else "bar" if "█" <= char <= "▏" else "word"


def shapes(line, top, console):
    """Yield a line's SVG. Each character is placed in its cell, so any font keeps the columns."""
    cell = 0
    for text, style, _ in line.render(console):
        colour = style.color.get_truecolor(THEME) if style and style.color else None
        paint = f'fill="{(colour or THEME.foreground_color).hex}"'
        paint += ' font-weight="bold"' * bool(style and style.bold)
        paint += ' opacity=".6"' * bool(style and style.dim)
        for kind, chars in groupby(text, kind_of):
            run, left = "".join(chars), MARGIN + cell * CELL_WIDTH
            if kind == "bar":  # in eighths of a cell
                width = sum(ord("▐") - ord(char) for char in run) / 8 * CELL_WIDTH
                box = f'x="{left:.1f}" y="{top + 3}" width="{width:.1f}" height="13"'
                yield f"<rect {box} {paint}/>"
            elif kind == "word":
                places = " ".join(f"{left + at * CELL_WIDTH:.1f}" for at in range(len(run)))
                yield f'<text x="{places}" y="{top + 14}" {paint}>{escape(run)}</text>'
            cell += cell_len(run)


def svg(text):
    lines, console = text.split(allow_blank=True), Console()
    width, height = COLUMNS * CELL_WIDTH + 2 * MARGIN, len(lines) * LINE_HEIGHT + 2 * MARGIN
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height}" '
        f'viewBox="0 0 {width:.0f} {height}" font-family="{FONTS}" font-size="14">',
        f'<rect width="100%" height="100%" rx="8" fill="{THEME.background_color.hex}"/>',
    ]
    for number, line in enumerate(lines):
        parts += shapes(line, MARGIN + number * LINE_HEIGHT, console)
    return "\n".join([*parts, "</svg>\n"])


def main():
    commands = {
        "peek": "peek chats.loom --pack --max-length 64",
        "inspect": "inspect manual.loom --max-length 1024 --max-tokens 8192",
    }
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch).resolve()
        build_stores(folder)
        for name, arguments in commands.items():
            (IMAGES / f"{name}.svg").write_text(svg(screen(folder, arguments)), "utf-8")


if __name__ == "__main__":
    main()
