"""The manual's pages, and the Python examples in them."""

import re
from dataclasses import dataclass
from pathlib import Path
from textwrap import dedent

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

_EXAMPLE = re.compile(r"(?:<!-- Not run: (.+) -->\s*)?^ *```(?:python|py)\n((?s:.*?))^ *```", re.MULTILINE)


@dataclass(frozen=True)
class Example:
    line: int
    code: str
    excuse: str | None


def examples_in(page: Path) -> list[Example]:
    text = page.read_text()
    return [
        Example(text.count("\n", 0, found.start(2)) + 1, dedent(found[2]), found[1])
        for found in _EXAMPLE.finditer(text)
    ]
