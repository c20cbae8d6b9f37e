"""The text that checks run on."""

import random
from pathlib import Path

from benchrunner.errors import UsageError
from benchrunner.files.text import read_text
from benchrunner.models import hub
from benchrunner.models.tokenizer import Tokenizer
from benchrunner.tasks import catalog
from benchrunner.tasks.readers.rows import read_rows

PROSE = catalog.FOLDER / "prose.txt"
WIKITEXT = ("Salesforce/wikitext", "wikitext-2-raw-v1/test-00000-of-00001.parquet")


def lines(path: Path | None = None) -> list[str]:
    """Of a user's file, or our own passages of unequal length."""
    found = [line for line in read_text(path or PROSE).split("\n") if line.strip()]
    if not found:
        raise UsageError(f"{path} has no text.")
    return found


def long_text(tokenizer: Tokenizer, passages: list[str], length: int) -> list[int]:
    """Shuffled sentences under random numbers, so that far into the text some tokens are still hard to predict."""
    rng, ids = random.Random(length), list(tokenizer.leading_ids)
    sentences = [sentence for passage in passages for sentence in passage.split(". ")]
    while len(ids) < length:
        ids += tokenizer.encode("".join(f"{rng.randrange(10**4)}. {rng.choice(sentences)}\n" for _ in range(64))).ids
    return ids[:length]


def wikitext(path: Path | None) -> str:
    """The data set's rows, joined by a blank line. In the raw file, a row is a line and a blank one is empty."""
    path = path or hub.dataset_file(*WIKITEXT, "Give a local copy with --wikitext FILE.")
    if path.suffix.lower() == ".parquet":
        return "\n\n".join(row.text("text") for row in read_rows(path))
    rows = read_text(path).removesuffix("\n").split("\n")
    return "\n\n".join(row + "\n" if row.strip() else "" for row in rows)
