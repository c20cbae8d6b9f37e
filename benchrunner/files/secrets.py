"""Keeping credentials out of run folders, job scripts and logs."""

import base64
import json
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any
from urllib.parse import quote, unquote

from benchrunner.errors import UsageError

HIDDEN = "***"
SHORTEST = 6  # hiding a shorter secret wherever it stands would hide ordinary words and numbers
TELLING = 16  # so many characters of a secret give it away
CUT_OFF = 10  # so many of a key's first characters at the end of a reply are no chance
LONGEST_PLAIN_NUMBER = 10  # as number_string asks for
COMMAND_LINES = ("serve", "good", "bad")  # the settings that hold one
VARIABLE = "BENCHRUNNER_HIDDEN_"

_NAME = re.compile(
    r"(?:^|[_.\s-])(?:key|token|(?:api|access|secret|private)_?keys?|(?:access|api|auth|hf)_?tokens?|secrets?|passwords?|"
    r"passwd|pwd|passphrase|auth|authorization|bearer|cookies?|credentials?)(?:_?\d+|_value)?$",
    re.IGNORECASE,
)
_OF_A_VOCABULARY = re.compile(r"(?:^|[_.-])(?:bos|eos|eot|pad|unk|sep|stop|mask)[_-]token$", re.IGNORECASE)
_SECRET_FLAG = re.compile(r"-hft|--api[_-]ke?")  # llama.cpp's --hf-token, and what argparse takes for --api-key
_CAMEL_HUMP = re.compile(r"(?<=[a-z0-9])(?=[A-Z])")
# A password may itself hold "@" or "/", so the user's part runs to the last "@". An image's digest follows one too.
_URL_USER = re.compile(r"(?<=://)(?:[^/\s:]{0,99}:(?!\d{2,5}[/?])[^\s\"]{1,999}|[^/\s\"]{1,999})(?=@(?!sha256:))")
_HEADER = re.compile(r"([\w-]+): +(\S.*)")
_OPTION = re.compile(r"(?<!\S)(--[\w-]+) +([^\s-]\S*)")
_URL_QUERY = re.compile(r"(?<=[?&])([\w.-]+)=([^&\s'\"]+)")
_AUTHORIZATION = re.compile(r"\b(Bearer |Basic (?=[\w+/]{12,}))([^\s'\",}\]]+)")
_ASSIGNMENT = re.compile(r"(?<![\w.-])([\w.-]+)(\\?['\"]?(?: ?= ?|: ?)\\?['\"]?)(?=([^\s'\"\\,&{}\[\]]+))")
_KEY_VALUE = re.compile(r"(--engine-arg=|--config=)?([^\s=]+)=(.*)", re.DOTALL)
_PLAIN_WORD = re.compile(r"(?:[\w@%+=:,./-]|\{port\}|\*\*\*)+")
_known: set[str] = set()
_keys: set[str] = set()  # of the servers that we start


def is_secret(name: str) -> bool:
    if _OF_A_VOCABULARY.search(name):
        return False
    return bool(_NAME.search(name) or _NAME.search(_CAMEL_HUMP.sub("_", name)))


def hidden_in(value: Any) -> Any:
    """A copy of a JSON value without its secrets. From then on, `scrub` hides them in any text too."""
    if isinstance(value, Mapping):
        marked = {name for name in value if is_secret(str(name))}
        if is_secret(str(value.get("name"))):  # a header or a variable, as {"name": ..., "value": ...}
            marked.add("value")
        stated = {name: value[name] for name in COMMAND_LINES if isinstance(value.get(name), str | list)}
        lines = {
            name: hidden_in_line(line if isinstance(line, str) else shlex.join(map(str, line)))
            for name, line in stated.items()
        }
        return {name: lines.get(name) or (_hide if name in marked else hidden_in)(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        # In a list of arguments or in a header's pair, a name is followed by its value.
        named = [
            False,
            *(isinstance(item, str) and not re.search(r"[\s=:]", item) and is_secret(item) for item in value),
        ]
        return [_hide(item) if secret else hidden_in(item) for item, secret in zip(value, named, strict=False)]
    return _in_word(value) if isinstance(value, str) else value


def hidden_in_command(words: Sequence[str]) -> list[str]:
    hidden = []
    for before, word in zip(["", *words], words, strict=False):
        flag, _, value = word.partition("=")
        if before.removeprefix("--") in COMMAND_LINES and before.startswith("--"):
            hidden.append(hidden_in_line(word))
        elif flag.removeprefix("--") in COMMAND_LINES and flag.startswith("--") and value:
            hidden.append(f"{flag}={hidden_in_line(value)}")
        else:
            hidden.append(_in_word(word))
    return hidden


def hidden_in_line(line: str) -> str:
    """A server's command line. Every value of a flag such as --api-key is a secret, and it may have several."""
    try:
        words = shlex.split(line)
    except ValueError:  # it will be refused, and cannot be told apart
        return HIDDEN
    hidden, takes_secrets = [], False
    for before, word in zip(["", *words], words, strict=False):
        name, equals, value = word.partition("=")
        is_first_value = takes_secrets and before.startswith("-") and "=" not in before and not word.startswith("--")
        if takes_secrets and (is_first_value or not word.startswith("-")):
            hidden.append(_hide_keys(word))
        elif word.startswith("-") and (takes_secrets := is_secret(name) or bool(_SECRET_FLAG.fullmatch(name))):
            hidden.append(f"{name}={_hide_keys(value)}" if equals else word)
        elif re.fullmatch(r"-\w*c", before) and " " in word:  # a shell's script
            hidden.append(hidden_in_line(word))
        else:
            hidden.append(f"{name}={_hide_keys(value)}" if equals and is_secret(name) else _in_word(word))
    return " ".join(map(_quoted, hidden))


def scrub_for_server(text: str) -> str:
    """A line of a server's log. It may well repeat its own keys, so even the short ones go."""
    for key in sorted(filter(None, _keys), key=len, reverse=True):
        text = re.sub(rf"(?<![\w-]){re.escape(key)}(?![\w-])", HIDDEN, text)
    return scrub(text)


def _hide_keys(value: str) -> str:
    _keys.update(keys := [value, *value.split(",")])
    return _hide(keys)


def _quoted(word: str) -> str:
    """As a shell takes it: of NAME=value, only the value is quoted."""
    name = found[0] if (found := re.match(r"\w+=", word)) else ""
    return word if _PLAIN_WORD.fullmatch(word) else name + shlex.quote(word.removeprefix(name))


def scrub(text: str) -> str:
    """Free text, such as an error, without the secrets that are known or that it marks as such."""
    text = _URL_USER.sub(lambda match: _hide_user(match[0]), text)
    text = _URL_QUERY.sub(lambda match: f"{match[1]}={_hide(match[2]) if is_secret(match[1]) else HIDDEN}", text)
    text = _AUTHORIZATION.sub(lambda match: match[1] + _hide(match[2]), text)
    for match in reversed(list(_ASSIGNMENT.finditer(text))):
        name, sign, value = match.groups()
        # In prose, a plain word before a colon introduces no credential: "the pass key: 71432".
        marked = not name.isalpha() or _CAMEL_HUMP.search(name) or (sign.strip() != ":" and name.lower() != "key")
        if marked and is_secret(name) and value not in ("Bearer", "Basic"):
            text = text[: match.start(3)] + HIDDEN + text[match.end(3) :]
    for secret in _secrets():
        for form in _encodings(secret):
            text = text.replace(form, HIDDEN)
        if len(secret) > TELLING and secret[:TELLING] in text:  # a server may quote only its start
            text = re.sub(re.escape(secret[:TELLING]) + r"[^\s'\"]*", HIDDEN, text)
    return text


def shows_one(reply: str) -> bool:
    """Whether a model's text holds a known secret, or as much of one as its budget let through.

    A server that needs no key is often given a plain word or number for one, which a model may well write.
    """
    for secret in _secrets() if reply else ():
        is_word = secret.isalpha() and secret in (secret.lower(), secret.upper(), secret.title())
        if (is_word and len(secret) < TELLING) or (secret.isdigit() and len(secret) <= LONGEST_PLAIN_NUMBER):
            continue
        parts = [
            form[at : at + TELLING] for form in _encodings(secret) for at in range(max(len(form) - TELLING, 0) + 1)
        ]
        is_cut_off = any(reply.endswith(secret[:size]) for size in range(CUT_OFF, TELLING))
        if any(part in reply for part in parts) or is_cut_off:
            return True
    return False


def _secrets() -> list[str]:
    """The secrets that are known or in the environment, longest first."""
    in_environment = {
        value.strip() for name, value in os.environ.items() if name.startswith(VARIABLE) or _holds_secret(name)
    }
    return sorted((secret for secret in _known | in_environment if len(secret) >= SHORTEST), key=len, reverse=True)


def _encodings(secret: str) -> tuple[str, ...]:
    return secret, json.dumps(secret)[1:-1], quote(secret, safe="")


def moved_to_environment(words: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """A command in which each value that holds a secret names a variable instead, and those variables."""
    command: list[str] = []
    variables: dict[str, str] = {}
    for before, word, hidden in zip(["", *words], words, hidden_in_command(words), strict=False):
        if hidden != word and HIDDEN in hidden:
            match = None if before.removeprefix("--") in COMMAND_LINES else _KEY_VALUE.fullmatch(word)
            head = word[: match.start(3)] if match and "://" not in match[2] else ""
            name = f"{VARIABLE}{len(variables) + 1}"
            variables[name], word = word.removeprefix(head), f"{head}env:{name}"
        command.append(word)
    return command, variables


def filled_from_environment(words: Sequence[str]) -> list[str]:
    def value(match: re.Match[str]) -> str:
        if not os.environ.get(match[1]):
            raise UsageError(f"This command takes a secret from {match[1]}, which is not set. Export it.")
        return os.environ[match[1]]

    return [re.sub(rf"env:({VARIABLE}\w+)$", value, word) for word in words]


@cache  # it is asked about every variable, for every text that is scrubbed
def _holds_secret(variable: str) -> bool:
    return is_secret(variable) and variable != "PWD"


def _in_word(word: str) -> str:
    """Hides the secrets in a word of a command or in a setting's text: KEY=VALUE, JSON, or anything else."""
    match = _KEY_VALUE.fullmatch(word)
    if match and is_secret(match[2]) and "://" not in match[2]:
        return word[: match.start(3)] + _hide(match[3])
    start = match.start(3) if match and not word.startswith(("{", "[")) else 0
    with suppress(ValueError, RecursionError):
        value = json.loads(word[start:])
        if isinstance(value, dict | list):
            hidden = hidden_in(value)
            return word if hidden == value else word[:start] + json.dumps(hidden)
    if (header := _HEADER.fullmatch(word)) and is_secret(header[1]):
        return f"{header[1]}: {_hide(header[2])}"
    return scrub(
        _OPTION.sub(lambda option: f"{option[1]} {_hide(option[2])}" if is_secret(option[1]) else option[0], word)
    )


def _hide(value: Any) -> str:
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            _hide(item)
    else:
        _known.update([str(value), str(value).removeprefix("Bearer ")])
    return HIDDEN


def _hide_user(credentials: str) -> str:
    """Hides a URL's user part, and remembers its password and its Basic header, either of which a server may quote."""
    plain = unquote(credentials)
    if ":" in plain:
        _hide([credentials.partition(":")[2], plain.partition(":")[2]])
        _hide(base64.b64encode(plain.encode(errors="replace")).decode())
    return HIDDEN
