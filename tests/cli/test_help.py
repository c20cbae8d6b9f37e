import re
import shlex
import threading

import pytest

import benchrunner
from benchrunner import log
from benchrunner.cli import app
from benchrunner.settings.checks import CHECKS

COMMANDS = [*(name for name in app.COMMANDS if name != app.DROP_IN), *(f"check {name}" for name in (*CHECKS, "all"))]


def test_the_version_is_the_packages(cli):
    assert cli("--version").out == f"benchrunner {benchrunner.__version__}\n"


def test_every_command_is_listed_under_a_title_with_a_whole_summary(cli):
    listing = cli("--help").out.partition("Test a model or an engine:")[2]
    assert set(re.findall(r"^  ([a-z-]+)  ", listing, re.MULTILINE)) == set(app.COMMANDS)
    assert "..." not in listing


def test_flags_stand_in_titled_groups(cli):
    sections = dict(re.findall(r"^(\w+):\n((?:  .*\n)+)", cli("run", "--help").out, re.MULTILINE))
    for title, flag in {"Model": "--revision", "Examples": "--lengths", "Gates": "--threshold", "Job": "--out"}.items():
        assert f"  {flag} " in sections[title]


@pytest.mark.parametrize("command", COMMANDS)
def test_the_example_in_a_commands_help_is_one_that_it_takes(cli, tmp_path, command):
    (tmp_path / "release.toml").write_text('[[run]]\ntasks = ["passkey"]\n')
    program, *words = shlex.split(cli(*command.split(), "--help").out.partition("Example:")[2])
    assert (program, words[: len(command.split())]) == ("benchrunner", command.split())
    assert callable(app.parse(words).execute)


@pytest.mark.parametrize(
    ("words", "names", "given"),
    [
        ("passkey --out=a --lengths 4k", ["passkey"], {"out": "a", "lengths": "4k"}),
        ("--treshold 99 passkey --out a", ["passkey"], {"out": "a"}),
        ("--treshold=99 passkey -x --json qa_1", ["passkey", "qa_1"], {"as_json": True}),
        ("passkey --no-prefix-reuse --threshold", ["passkey"], {"prefix_reuse": False}),
        ("--config a=1 --config b=2", [], {"config": ["a=1", "b=2"]}),
    ],
)
def test_a_wrong_flag_does_not_hide_the_others(words, names, given):
    assert app.parse_leniently("run", words.split()) == (names, given)


def test_a_countdown_gives_a_time_only_while_its_pace_supports_one(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(log.time, "monotonic", lambda: now[0])
    countdown = log.Countdown("replaying", 400)
    now[0] = 60
    assert countdown.line() == "[  0%] replaying: 1:00 elapsed"
    countdown.advance(100)
    now[0] = 90
    assert countdown.line() == "[ 25%] replaying: 1:30 elapsed, about 2:30 left"
    now[0] = 600
    assert countdown.line() == "[ 25%] replaying: 10:00 elapsed"


def test_a_countdown_speaks_during_one_long_step_and_for_those_within_it(monkeypatch):
    monkeypatch.setattr(log, "QUIET_S", 0.01)
    lines, heard = [], threading.Semaphore(0)
    sink = log.sent_to(lambda level, text: (lines.append(text), heard.release()))
    with sink, log.Countdown("the whole", 2), log.Countdown("a part", 1):
        assert all(heard.acquire(timeout=30) for _ in range(3))
    assert all("the whole" in line for line in lines)
