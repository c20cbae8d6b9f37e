"""--thinking: only a final answer earns a score, and a budget that runs out decides nothing."""

import json
import shutil
from pathlib import Path

import pytest
import tokenizers

import benchrunner
from benchrunner.models.tokenizer import Tokenizer
from tests import tiny
from tests.support import manifest, rows, summary
from tests.templates import ALWAYS_OPENS, CHANNELS, PLAIN, SWITCHED, template, with_thought

ON = ["--thinking", "on", "--thinking-budget", 100]
ENDLESS = "<think>It may be KEY." + " But wait." * 200
ANALYSIS, FINAL = "<unk>analysis<|system|>", "<|assistant|><unk>final<|system|>"


@pytest.fixture
def served(cli, stub):
    """Runs six passkeys on a server that writes `replies` in turn, with the key in place of KEY.

    A pair is a thought that its reasoning parser has set apart, and the content.
    """

    def run(replies, *args, source=PLAIN, takes="ids", ids=True, out="run", owner="vllm"):
        tokenizer = Tokenizer.load(str(tiny.save_tokenizer(Path("model"), source)))

        def write(response):
            (choice,), request = response["choices"], server.requests[-1]
            key = (choice["text"] if takes == "ids" else choice["message"]["content"]).strip(" .")
            reply = replies[(len(server.requests) - 1) % len(replies)]
            thought, content = reply if isinstance(reply, tuple) else ("", reply)
            thought, content = thought.replace("KEY", key), content.replace("KEY", key)
            whole = tokenizer.encode(thought + content).ids.tolist()
            made = whole[: request["max_tokens"]]
            text = content if thought else tokenizer.decode(made)
            choice |= {"text": text} if takes == "ids" else {"message": {"content": text or None}}
            if thought:
                choice["message"]["reasoning_content"] = thought
            choice["logprobs"] = {"token_logprobs": [-0.01] * len(made)} if takes == "ids" else None
            choice |= {"token_ids": made if ids else None, "finish_reason": "stop" if made == whole else "length"}
            response["usage"]["completion_tokens"] = len(made)

        server = run.server = stub(tokenizer, takes=[takes], owner=owner, always=write, window=1024)
        engine = ["--engine", "openai", "--base-url", server.url, "--model", "model"]
        return cli("passkey", *engine, "--lengths", 300, "--depth-steps", 3, "--out", out, *args)

    return run


def outcomes(folder="run"):
    return {row["outcome"] for row in rows(folder)}


@pytest.mark.parametrize(
    ("source", "takes", "reply"),
    [
        (PLAIN, "ids", "<think>THOUGHT</think>ANSWER"),
        (PLAIN, "ids", "<unk>THOUGHT<|system|>ANSWER"),
        (SWITCHED, "ids", "<think>\nTHOUGHT\n</think>\n\nANSWER</s>"),
        (ALWAYS_OPENS, "ids", "THOUGHT</think>ANSWER"),
        (ALWAYS_OPENS, "chat", "THOUGHT</think>ANSWER"),
        (ALWAYS_OPENS, "chat", ("THOUGHT", "ANSWER")),
        (CHANNELS, "ids", f"{ANALYSIS}THOUGHT{FINAL}ANSWER"),
    ],
)
@pytest.mark.parametrize(("thought", "answer", "code"), [("Is it 1?", "KEY", 0), ("KEY", "I forget", 1)])
def test_only_the_final_answer_is_scored(served, source, takes, reply, thought, answer, code):
    def filled(text):
        return text.replace("THOUGHT", thought).replace("ANSWER", answer)

    reply = tuple(map(filled, reply)) if isinstance(reply, tuple) else filled(reply)
    assert served([reply], *ON, source=source, takes=takes).code == code
    for row in rows("run"):
        stored = [row[name].strip().replace(row["ground_truth"], "KEY") for name in ("thinking", "prediction")]
        assert stored == [thought, answer]


@pytest.mark.parametrize(
    ("source", "takes", "reply"),
    [
        (PLAIN, "ids", ENDLESS),
        (PLAIN, "ids", ENDLESS.removeprefix("<think>")),
        (ALWAYS_OPENS, "ids", ENDLESS.removeprefix("<think>")),
        (CHANNELS, "ids", ANALYSIS + ENDLESS.removeprefix("<think>")),
        (SWITCHED, "chat", (ENDLESS, "")),
    ],
    ids=["tagged", "unmarked", "opened", "channel", "parsed"],
)
def test_a_thought_that_uses_up_the_budget_is_inconclusive(served, source, takes, reply):
    result = served([reply], *ON, "--fail-fast", source=source, takes=takes)
    assert result.code == 4 and "6 of 6 replies ran out of budget" in result.out
    assert outcomes() == {"out_of_budget"} and summary("run")["tasks"]["passkey"]["score"] is None


def test_an_answer_that_thinking_crowds_out_is_no_miss_but_one_that_loops_is(served):
    served(["<think></think>KEY"], *ON, out="sizes")
    room = served.server.requests[0]["max_tokens"] - len(rows("sizes")[0]["output_ids"])
    assert served([f"<think>{'~' * (room - 1)}</think>So, KEY"], *ON).code == 4
    assert served(["<think>KEY</think>" + "~" * 500], *ON, out="loops").code == 1
    assert outcomes("loops") == {"repeating"}


def test_a_reply_that_ends_inside_its_thought_is_a_miss(served):
    assert served(["It is KEY"], *ON, source=ALWAYS_OPENS).code == 1
    assert outcomes() == {"cut_off"}


def test_a_reply_without_a_thought_gets_only_the_answers_budget(served):
    assert served(["KEY"], *ON).code == 0
    assert served(["~" * 80 + " KEY"], *ON, source=SWITCHED, out="late").code == 1


@pytest.mark.parametrize(
    ("reply", "code"),
    [
        ("<muse>Is it 1?</muse>KEY", 0),
        ("<muse>Is it 1?</muse>I forget", 1),
        ("<muse>KEY</muse>I forget", 3),
        ("<key>KEY</key>", 0),
        ("<key>KEY</key> it is", 3),
        ("My steps: KEY" + "~" * 80 + " My reply: I forget", 3),
        ("My steps: " + "~" * 80 + " My reply: KEY", 3),
        ("My steps: " + "~" * 80 + " My reply: I forget", 1),
    ],
)
def test_marks_that_the_template_never_shows_give_no_wrong_verdict(served, reply, code):
    result = served([reply], *ON)
    assert result.code == code and ("cannot be told from its answer" in result.err) == (code == 3)


@pytest.mark.parametrize("thinking", [ON, []])
def test_a_chat_server_may_hide_the_thought_that_our_template_opens(served, thinking):
    hidden = {"source": ALWAYS_OPENS, "takes": "chat", "ids": False}
    assert served(["KEY"], *thinking, **hidden).code == 3
    assert served(["I forget"], *thinking, **hidden, out="wrong").code == 1


@pytest.mark.parametrize(("ids", "code"), [(True, 4), (False, 3)])
def test_a_chat_servers_thought_in_special_tokens_is_not_scored_with_thinking_off(served, ids, code):
    assert served([f"{ANALYSIS} KEY" + " But wait." * 50], source=CHANNELS, takes="chat", ids=ids).code == code


@pytest.mark.parametrize(
    ("reply", "code"), [("[THINK]KEY" + "~" * 99, 4), ("<think>KEY" + "~" * 99, 4), ("[THINK]KEY[/THINK]", 1)]
)
def test_a_thought_that_follows_the_cue_is_not_scored(served, reply, code):
    assert served([reply], "--max-new-tokens", 40).code == code


def test_a_run_without_chat_needs_no_working_template(served):
    assert served(["KEY"], "--chat", "off", source="{{ raise_exception('broken') }}").code == 0


def test_a_heading_opens_no_thought(served):
    assert served(["[Analysis] KEY"], takes="chat").code == 0


def test_rulers_finished_prompts_refuse_what_they_would_ignore(scripted):
    row = {"input": "<|im_start|>user\nIt is 7.\nWhat is it?", "answer_prefix": " It is", "outputs": ["7"]}
    Path("rows.jsonl").write_text(json.dumps(row))
    given = ["--data", "rows.jsonl"]
    assert scripted(*given, *ON).refused("start the answer")
    model = tiny.save_tokenizer(Path("model"), template(start="{{ effort }}"))
    assert scripted(*given, "--model", model, "--chat-template-arg", "effort=low").refused("sent as they are")


def test_a_word_in_the_template_is_no_variable(served):
    assert served(["KEY"], "--chat-template-arg", "think=true", source=SWITCHED).refused("no such variable")
    assert served(["KEY"], "--chat-template-arg", "content=x", source=SWITCHED).refused("no such variable")


def test_a_server_that_drops_the_marks_gives_no_verdict(served):
    result = served([f"{ANALYSIS}KEY{FINAL}I forget"], *ON, source=CHANNELS, ids=False)
    assert result.code == 3 and "cannot be told from its answer" in result.err
    assert served.server.requests[0]["skip_special_tokens"] is False


def test_a_thought_that_a_chat_server_opens_is_not_scored_with_thinking_off(served):
    assert served([ENDLESS.removeprefix("<think>")], source=ALWAYS_OPENS, takes="chat").code == 4


@pytest.mark.parametrize("gate", [[], ["--threshold", 50], ["--threshold", "none"]])
def test_one_unfinished_thought_withholds_a_pass_wherever_the_run_is_judged(served, cli, gate):
    assert served(["<think></think>KEY"] * 5 + [ENDLESS], *ON, *gate).code == 4
    assert {each["verdict"] for each in summary("run")["gates"]} <= {"inconclusive", "measured"}
    assert summary("run")["tasks"]["passkey"]["diagnosis"]["effective_length"] is None
    shutil.copy("run/preds_passkey.jsonl", ".")
    assert cli("score", "run").code == cli("score", "preds_passkey.jsonl", "--threshold", 50).code == 4


def test_a_miss_still_fails_beside_an_unfinished_thought(served):
    assert served([ENDLESS, "<think></think>1"], *ON, "--fail-fast").code == 1


@pytest.mark.parametrize("gate", [["--margin", 90], ["--same"]])
def test_an_unfinished_thought_on_either_side_leaves_a_comparison_open(served, cli, gate):
    right = "<think>Hm.</think>KEY"
    for out, replies in {"whole": [right], "again": [right], "one": [right] * 5 + [ENDLESS], "all": [ENDLESS]}.items():
        served(replies, *ON, out=out)
    assert cli("compare", "whole", "again", *gate).code == 0
    for other in ("one", "all"):
        assert cli("compare", "whole", other, *gate).code == cli("compare", other, "whole", *gate).code == 4


def test_the_budget_comes_on_top_of_the_length(served, cli):
    served(["KEY"], *ON)
    served(["KEY"], "--thinking", "on", "--thinking-budget", 700, out="more")
    assert [row["prompt_sha256"] for row in rows("run")] == [row["prompt_sha256"] for row in rows("more")]
    assert all(960 < len(sent["ids"]) + sent["max_tokens"] <= 1000 for sent in served.server.requests)
    assert served(["KEY"], *ON, "--lengths", "max", "--dry-run", "--json").json["longest"] == 1024
    assert served(["KEY"], *ON, "--lengths", 1000, out="long").refused("100 more for thinking", "--thinking-budget")
    assert served(["KEY"], "--thinking", "on", out="long").refused("Lower --thinking-budget")


@pytest.mark.parametrize("owner", ["vllm", "someone"])
@pytest.mark.parametrize("takes", ["ids", "chat"])
def test_template_arguments_reach_the_template_and_the_server(served, tokenizers, takes, owner):
    source = template(question="{{ m.content }}{{ effort }}")
    assert served(["KEY"], *ON, "--chat-template-arg", "effort=low", source=source, takes=takes, owner=owner).code == 0
    sent = served.server.requests[0]
    assert tokenizers["tiny"].decode(sent["ids"]).endswith("pass key?low")
    assert sent.get("chat_template_kwargs") == ({"enable_thinking": True, "effort": "low"} if takes == "chat" else None)
    assert manifest("run")["identity"]["chat_template_arg"] == {"effort": "low"}


def test_prepared_prompts_keep_their_thinking(cli, scripted, tiny_model):
    prepare = ["prepare", "passkey", "--model", tiny_model, "--lengths", 300, "--stop", 2]
    assert cli(*prepare, *ON, "--out", "on.jsonl").code == cli(*prepare, "--out", "off.jsonl").code == 0
    first = rows("on.jsonl")[0]
    assert first["thinking_budget"] == 100 and not first["prompt"].endswith("The pass key is")
    assert scripted("--data", "on.jsonl").refused("Add --thinking on")
    assert scripted("--data", "off.jsonl", *ON).refused("prepared without thinking")
    assert scripted("--data", "on.jsonl", *ON, reply="<think>" + "~" * 500).code == 4
    assert len(rows("run")[0]["output_ids"]) == first["max_new_tokens"]
    assert (
        cli("export", "run").code == 0 and rows("request.jsonl")[0]["request"]["max_tokens"] == first["max_new_tokens"]
    )


def test_the_api_takes_the_same_settings(tiny_model):
    asked = {"engine": "tests.scripted:Scripted", "model": tiny_model, "lengths": [300], "depth_steps": 2}
    result = benchrunner.run("passkey", **asked, thinking="on", thinking_budget=50, out="run")
    assert result.verdict == "pass" and manifest("run")["identity"]["thinking_budget"] == 50


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--thinking-budget", 10], "needs --thinking on"),
        (["--thinking", "on", "--thinking-budget", 0], "--thinking-budget"),
        ([*ON, "--chat", "off"], "needs a chat template"),
        ([*ON, "--stop-string", "."], "would end a thought"),
        ([*ON, "--chat-template-arg", "enable_thinking=false"], "would turn --thinking on off"),
        (["--chat-template-arg", "effort=low"], "no such variable"),
        (["--chat-template-arg", "add_generation_prompt=false"], "cannot set"),
    ],
)
def test_a_setting_that_could_not_take_effect_is_refused(scripted, args, message):
    assert scripted(*args).refused(message)


def test_an_answer_cannot_spend_the_thinking_budget(served):
    result = served(["<think>Hm.</think>" + "Let me see now. " * 4 + "KEY"], *ON, "--max-new-tokens", 16)
    assert result.code == 4 and "what was left of the thinking budget" in result.out
    assert summary("run")["tasks"]["passkey"]["score"] == 100


@pytest.mark.parametrize("thinking", [[], ON])
def test_an_answer_that_lands_in_the_reasoning_is_no_miss(served, thinking):
    result = served([("KEY", "")], *thinking, source=SWITCHED, takes="chat", ids=False)
    assert result.code == 3 and "reasoning" in result.err and "below" not in result.out


@pytest.mark.parametrize("reply", ["Maybe KEY? No.</think>It is 0.", "KEY or not</think>I forget", "KEY" + " hm" * 99])
def test_a_thought_whose_marks_a_chat_server_dropped_earns_nothing(served, reply):
    special = template(with_thought("<unk>", "<|system|>"), "")
    assert (
        served(["<unk>" + reply.replace("</think>", "<|system|>")], source=special, takes="chat", ids=False).code == 3
    )


@pytest.mark.parametrize(("hidden", "code"), [(None, 3), (2, 3), (0, 0)])
def test_marks_that_only_tokenizer_json_calls_special_may_be_dropped_too(cli, stub, smol, hidden, code):
    model = shutil.copytree(smol, Path("model"), ignore=shutil.ignore_patterns("*.safetensors"))
    (model / "chat_template.jinja").write_text(template(with_thought("<think>", "</think>"), ""))
    backend = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))
    backend.add_special_tokens(["<think>", "</think>"])
    backend.save(str(model / "tokenizer.json"))
    tokenizer = Tokenizer.load("model")

    def write(response):
        (choice,) = response["choices"]
        text = f"Maybe {choice['message']['content'].strip(' .')}? No.It is 0."
        choice |= {"message": {"content": text}, "token_ids": None, "logprobs": None, "finish_reason": "stop"}
        response["usage"]["completion_tokens"] = None if hidden is None else tokenizer.count(text) + 1 + hidden

    server = stub(tokenizer, takes=["chat"], always=write, window=1024)
    engine = ["--engine", "openai", "--base-url", server.url, "--model", "model"]
    assert cli("passkey", *engine, "--lengths", 300, "--depth-steps", 3, "--max-new-tokens", 40).code == code
