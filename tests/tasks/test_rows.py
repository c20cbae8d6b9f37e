import gzip
import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchrunner.errors import UsageError
from benchrunner.tasks.readers import rows as reader
from benchrunner.tasks.readers.rows import read_rows

ROWS = [{"context": "one\u2028two \u4e16\u754c", "answer": "7"}, {"context": "[x], {y}\n", "answer": ["8"]}]
CLEAN = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
FORMS = {
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "blank lines": ("\n \n" + CLEAN.replace("\n", "\n\n")).encode(),
    "no last newline": CLEAN.strip().encode(),
    "concatenated": b"".join(json.dumps(row).encode("utf-8-sig") + b"\n" for row in ROWS),
    "gzip": gzip.compress(CLEAN.encode("utf-16")),
    "array": json.dumps(ROWS, indent=2).encode(),
    "letter case": CLEAN.replace('"context"', '"Context"').replace('"answer"', '"ANSWER "').encode(),
}


def read(folder, content):
    (folder / "rows.jsonl").write_bytes(content)
    return list(read_rows(folder / "rows.jsonl"))


@pytest.mark.parametrize("form", FORMS)
def test_an_ordinary_file_reads_like_a_clean_one(tmp_path, form):
    assert [row.fields for row in read(tmp_path, FORMS[form])] == ROWS


@pytest.mark.parametrize("as_array", [False, True])
@pytest.mark.parametrize("indent", [None, 2])
def test_whatever_python_dumps_reads_back_exactly(tmp_path, as_array, indent):
    values = [{"a": float("nan"), "b": float("-inf"), "c": 1.0, "d": 10**30}, {"a": "half \ud83d of a pair"}]
    documents = [values] if as_array else values
    text = "\n".join(json.dumps(document, indent=indent) for document in documents)
    assert repr([row.fields for row in read(tmp_path, text.encode())]) == repr(values)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


@given(st.lists(st.dictionaries(st.sampled_from("abc"), JSON), max_size=5), st.integers(1, 40), st.booleans())
def test_rows_survive_any_block_boundary(tmp_path_factory, values, block, as_array):
    text = json.dumps(values, indent=1) if as_array else "\n".join(map(json.dumps, values))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reader, "BLOCK_CHARS", block)
        assert [row.fields for row in read(tmp_path_factory.getbasetemp(), text.encode())] == values


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"a": 1}\n\n{"a": "torn', "line 3: not valid JSON"),
        (b'{"a": 1}\n{"a": "torn\n{"a": 2}\n', "line 2: not valid JSON"),
        (b'{"a": 1}\ncontext,answer\n', "line 2: expected a JSON object"),
        (b'[{"a": 1},\n', "ends inside its JSON array"),
        (b'{"a": 1, "A": 2}', "appears twice"),
        (b'{"a": ' + b"[" * 200_000, "nested too deeply"),
        (b"[" * 200_000, "expected a JSON object"),
        (b'{"a": ' + b"1" * 9999 + b"}", "too many digits"),
        (b'{"a": "caf\xe9"}', "not UTF-8"),
        (gzip.compress(CLEAN.encode())[:-12], "damaged gzip"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_named_with_its_line(tmp_path, content, message):
    with pytest.raises(UsageError, match=rf"rows\.jsonl.*{message}"):
        read(tmp_path, content)


def test_a_row_above_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "MAX_ROW_CHARS", 100_000)
    with pytest.raises(UsageError, match="line 1: the row is longer than the limit of 100,000"):
        read(tmp_path, b'{"a": "' + b"x" * 10**6 + b'"}')


def test_an_array_is_streamed(tmp_path):
    path = tmp_path / "rows.json"
    path.write_text(json.dumps([{"context": "x" * 20_000}] * 1000))
    tracemalloc.start()
    try:
        assert sum(1 for _ in read_rows(path)) == 1000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 20
    finally:
        tracemalloc.stop()
