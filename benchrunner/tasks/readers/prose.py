"""A text in any script, as sentences that needles can go between."""

import re
from pathlib import Path

from benchrunner.errors import UsageError
from benchrunner.files.text import read_text
from benchrunner.tasks.catalog import ROW_SUFFIXES
from benchrunner.tasks.readers.rows import read_rows

# Text that a tokenizer would read as part of a chat template.
MARKER = re.compile(r"<[|\uff5c][^<>\n]{1,40}[|\uff5c]>|\[/?INST\]|</?s>|<(?:start|end)_of_turn>|<[be]os>")
LONGEST = 300
_END = r"""(?:[.!?\u2026\u061f\u06d4\u0964\u1362]["')\u201d\u2019]*\s|[\u3002\uff01\uff1f][\u201d\u300d]?|\n|\Z)"""
# Where no sentence ends in time, a word does. Failing that too, the text is cut anywhere.
_SENTENCE = re.compile(rf"(?s)(?:.{{1,{LONGEST}}}?{_END}|.{{1,{LONGEST}}}\s|.{{{LONGEST}}})\s*")


def sentences(path: Path) -> list[str]:
    if path.name.lower().endswith(ROW_SUFFIXES):
        text = "\n".join(row.text("text", "content", "context") for row in read_rows(path))
    else:
        text = read_text(path)
    text = "".join(f"{line}\n" for line in map(str.strip, text.split("\n")) if line)
    # A digit at the end of one piece must not join one at the start of the next.
    found = [piece + " " * piece[-1].isdigit() for piece in _SENTENCE.findall(text) if not MARKER.search(piece)]
    if not found or "\0" in text:
        raise UsageError(f"{path} has no text to use as a haystack.")
    return found
