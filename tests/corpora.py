"""Small made-up files in the shapes of SQuAD, HotpotQA and MRCR."""

import json

import pyarrow
import pyarrow.parquet

PEOPLE = 40


def passage(n):
    return f"Keeper {n} lives in Town{n}x." + " The lamp is lit at dusk." * (n % 5)


def question(n):
    return f"Where does Keeper {n} live?"


def squad():
    def asked(n):
        return [{"question": question(n), "answers": [{"text": f"Town{n}x"}]}, {"question": "Why?", "answers": []}]

    return {"data": [{"paragraphs": [{"context": passage(n), "qas": asked(n)} for n in range(PEOPLE)]}]}


def squad_on_the_hub():
    return [{"context": passage(n), "question": question(n), "answers": {"text": [f"Town{n}x"]}} for n in range(PEOPLE)]


def hotpot():
    return [
        {
            "question": question(n),
            "answer": f"Town{n}x",
            "context": [
                [f"K{n}", [passage(n)]],
                [f"T{n}", ["It is small.", " It has a well."]],
                ["Sea", ["It is wet."]],
            ],
            "supporting_facts": [[f"K{n}", 0], [f"T{n}", 0], [f"T{n}", 1]],
        }
        for n in range(PEOPLE)
    ]


def hotpot_on_the_hub():
    def columns(pairs, *names):
        return dict(zip(names, map(list, zip(*pairs, strict=True)), strict=True))

    return [
        row
        | {"context": columns(row["context"], "title", "sentences")}
        | {"supporting_facts": columns(row["supporting_facts"], "title", "sent_id")}
        for row in hotpot()
    ]


def save_questions(folder):
    folder.mkdir(exist_ok=True)
    (folder / "squad.json").write_text(json.dumps(squad()))
    (folder / "hotpotqa.json").write_text(json.dumps(hotpot()))
    return folder


def mrcr_row(turns):
    messages = []
    for n in range(turns):
        messages += [{"role": "user", "content": "a poem"}, {"role": "assistant", "content": f"The river runs {n}."}]
    messages.append({"role": "user", "content": "Prepend aB3 to the first poem."})
    return {"prompt": json.dumps(messages), "answer": "aB3The river runs 0.", "random_string_to_prepend": "aB3"}


def save_parquet(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    return path
