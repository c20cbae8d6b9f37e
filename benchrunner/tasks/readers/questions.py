"""SQuAD and HotpotQA, as their authors publish them or as the hub does."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from benchrunner.errors import UsageError
from benchrunner.tasks.readers.rows import read_rows


class Question(NamedTuple):
    text: str
    answers: tuple[str, ...]
    passages: tuple[str, ...]  # the passages that hold the answer


@dataclass(frozen=True)
class Corpus:
    questions: list[Question]
    passages: list[str]


Entry = tuple[Question, list[str]]  # a question, and every passage that came with it


def read(path: Path, dataset: str) -> Corpus:
    questions: list[Question] = []
    passages: dict[str, None] = {}
    entries = _squad if dataset == "squad" else _hotpot
    for row in read_rows(path):
        try:
            for question, its_passages in entries(_lowered(row.fields)):
                passages |= dict.fromkeys(passage for passage in its_passages if passage.strip())
                if question.passages and question.answers and all(map(str.strip, question.answers)):
                    questions.append(question._replace(text=question.text.strip()))
        except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
            problem = f"the field {error} is missing" if isinstance(error, KeyError) else "a field has another shape"
            raise row.error(f"this is not {dataset} data: {problem}.") from None
    questions = [question for question in questions if len(question.passages) < len(passages)]
    if not questions:
        raise UsageError(f"{path} needs a question that has an answer, and other passages to hide its own among.")
    return Corpus(questions, list(passages))


def _lowered(value: Any) -> Any:
    if isinstance(value, dict):
        return {key.lower(): _lowered(item) for key, item in value.items()}
    return [_lowered(item) for item in value] if isinstance(value, list) else value


def _columns(value: Any, *names: str) -> list[Any]:
    """The hub turns a list of records into a record of lists."""
    return list(zip(*(value[name] for name in names), strict=True)) if isinstance(value, dict) else value


def _squad(row: dict[str, Any]) -> Iterator[Entry]:
    nested = [paragraph for article in row.get("data", ()) for paragraph in article["paragraphs"]]
    for paragraph in nested or [{"context": row["context"], "qas": [row]}]:
        for asked in paragraph["qas"]:
            given = asked["answers"]
            answers = given["text"] if isinstance(given, dict) else [answer["text"] for answer in given]
            yield Question(asked["question"], tuple(map(str, answers)), (paragraph["context"],)), [paragraph["context"]]


def _hotpot(row: dict[str, Any]) -> Iterator[Entry]:
    passages = {title: f"{title}\n{''.join(text)}" for title, text in _columns(row["context"], "title", "sentences")}
    titles = dict.fromkeys(title for title, _ in _columns(row["supporting_facts"], "title", "sent_id"))
    needed = tuple(passages[title] for title in titles) if titles.keys() <= passages.keys() else ()
    yield Question(row["question"], (str(row["answer"]),), needed), list(passages.values())
