"""Refusing the settings of chat and thinking that could not take effect."""

import inspect
from itertools import pairwise

from benchrunner.errors import UsageError
from benchrunner.models.tokenizer import Tokenizer
from benchrunner.settings.run import RunSettings

PASSED_ON = {"tools", "documents"}  # the parameters of apply_chat_template that are variables of the template too


def check_chat_settings(settings: RunSettings, tokenizer: Tokenizer, takes_chat: bool) -> None:
    data = settings.data
    if data.chat == "on" and not tokenizer.chat_template:
        raise UsageError("--chat on: this tokenizer has no chat template. Use --chat off, or another --tokenizer.")
    if data.thinking == "on" and settings.engine.sampling.stop_strings:
        raise UsageError("--stop-string would end a thought as well as an answer. Leave it out with --thinking on.")
    if data.thinking == "on" and not data.chat_template_arg.get("enable_thinking", True):
        raise UsageError("--chat-template-arg enable_thinking would turn --thinking on off again. Leave one out.")
    ours = {"messages", *inspect.signature(tokenizer.backend.apply_chat_template).parameters} - PASSED_ON
    if taken := ours & data.chat_template_arg.keys():
        raise UsageError(f"--chat-template-arg cannot set {min(taken)}.")
    if takes_chat:  # the server has a template, which may not be the one that is here
        return
    template = tokenizer.chat_template if data.chat != "off" else None
    for flag, given in (("--thinking on", data.thinking == "on"), ("--chat-template-arg", data.chat_template_arg)):
        if given and not template:
            why = "--chat is off" if data.chat == "off" else "this tokenizer has none"
            raise UsageError(f"{flag} needs a chat template, and {why}.")
    for name in data.chat_template_arg:
        if name not in _names(template or ""):
            raise UsageError(f"--chat-template-arg {name}: the tokenizer's chat template has no such variable.")


def _names(template: str) -> set[str]:
    """Those in its code, other than attributes. A word of its text, such as the one in <think>, is no variable."""
    from jinja2 import Environment, TemplateSyntaxError

    try:
        tokens = [(kind, text) for _, kind, text in Environment().lex(template) if kind != "whitespace"]
    except TemplateSyntaxError as error:
        raise UsageError(f"The tokenizer's chat template failed ({error}). Use --chat off.") from error
    return {text for (_, before), (kind, text) in pairwise(tokens) if kind == "name" and before != "."}
