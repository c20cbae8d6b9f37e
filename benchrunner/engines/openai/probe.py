"""Finding out, with a few one-token requests, what a server is and takes."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from benchrunner.engines.openai import dialects
from benchrunner.engines.openai.client import Client, LmdeployClient, Refused
from benchrunner.engines.openai.stated import Stated, stated_by
from benchrunner.errors import UsageError
from benchrunner.models.tokenizer import Tokenizer

Input = Literal["ids", "text", "chat"]
Body = Callable[[dict[str, Any], int], dict[str, Any]]  # a request, from its fields and its budget
TEXT = "The road climbs the hill"


@dataclass(frozen=True)
class Server:
    dialect: dialects.Dialect
    models: tuple[str, ...]
    max_length: int | None
    stated: Stated
    input: Input
    adds_bos: bool = False
    logprobs: bool = False  # of the tokens that it generates
    echoes: bool = False  # and of the prompt's
    client: Client | None = None  # replaces the usual client, for lmdeploy's /generate


def probe(
    client: Client, model: str, tokenizer: Tokenizer, wanted: Input | None, body: Body, seconds: float, logprobs: bool
) -> Server:
    """Tries ids, then text, then chat messages. Without `logprobs`, no request asks for any."""
    listed: list[dict[str, Any]] = []
    with suppress(Refused):
        listed = [entry for entry in client.call_within(seconds, "models").get("data") or () if isinstance(entry, dict)]
    only = listed[0] if len(listed) == 1 else {}
    served = next((entry for entry in listed if entry.get("id") == model), only)
    dialect = dialects.DIALECTS.get(str(served.get("owned_by")), dialects.GENERIC)
    models = (str(served.get("id")),) if served else ()
    max_length = served.get("max_model_len") or (served.get("meta") or {}).get("n_ctx")
    stated = stated_by(client, served, model, max_length)
    ids, refusals = tokenizer.encode(TEXT).ids.tolist(), []

    def ask(path: str, via: Client = client, **fields: Any) -> dict[str, Any] | None:
        if "logprobs" in fields and not logprobs:
            return None
        try:
            return via.call_within(seconds, path, body(fields, 1))
        except Refused as refusal:
            refusals.append(refusal)
            return None

    def count(reply: dict[str, Any] | None) -> int | None:
        return ((reply or {}).get("usage") or {}).get("prompt_tokens")

    # A server that takes a list of ids for a batch of texts answers too, but not with this count.
    if wanted in (None, "ids") and count(ask("completions", prompt=ids)) == len(ids):
        scored = generated_logprobs(ask("completions", prompt=ids, logprobs=1, temperature=0))
        echo = ask("completions", prompt=ids, logprobs=1, echo=True, temperature=0) if dialect.echo else None
        echoed = generated_logprobs(echo)
        return Server(dialect, models, max_length, stated, "ids", logprobs=bool(scored), echoes=len(echoed) >= len(ids))
    if wanted in (None, "ids") and dialect.name == "lmdeploy" and len(listed) == 1:  # /generate takes no model's name
        direct = LmdeployClient(str(client.url), client.retries)
        if count(ask("completions", direct, prompt=ids)) == len(ids):
            scored = generated_logprobs(ask("completions", direct, prompt=ids, logprobs=1, temperature=0))
            return Server(dialect, models, max_length, stated, "ids", logprobs=bool(scored), client=direct)
    if dialect is dialects.GENERIC and any(r.status == 400 and "detail" in (r.body or ()) for r in refusals):
        dialect = dialects.TRANSFORMERS
    if wanted in (None, "text") and (reply := ask("completions", prompt=TEXT)):
        scored = generated_logprobs(ask("completions", prompt=TEXT, logprobs=1, temperature=0))
        adds_bos = (count(reply) or 0) > len(ids)
        return Server(dialect, models, max_length, stated, "text", adds_bos, logprobs=bool(scored))
    messages = [{"role": "user", "content": TEXT}]
    if wanted in (None, "chat") and ask("chat/completions", messages=messages):
        reply = ask("chat/completions", messages=messages, logprobs=True, top_logprobs=1, temperature=0)
        scored = generated_logprobs(reply)
        return Server(dialect, models, max_length, stated, "chat", logprobs=bool(scored))
    cause = refusals[-1] if refusals else "the server miscounted a prompt of ids"
    names = ", ".join(str(entry.get("id")) for entry in listed[:8])
    cure = f" It lists {names}: name one with --engine-arg served_model=NAME." if listed and model not in models else ""
    if "max_completion_tokens" in str(cause):
        cure = " Add --engine-arg budget_field=max_completion_tokens."
    raise UsageError(f"No request for {model} was accepted: {cause}.{cure}")


def generated_logprobs(reply: dict[str, Any] | None) -> list[Any]:
    """A reply's log-probabilities, from either of the two shapes that servers use."""
    reported = reply and (reply.get("choices") or [{}])[0].get("logprobs")
    if not isinstance(reported, dict):
        return []
    return reported.get("token_logprobs") or [step.get("logprob") for step in reported.get("content") or ()]
