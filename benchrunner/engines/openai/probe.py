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
Body = Callable[[dict[str, Any], int], dict[str, Any]]  # a request, from its own fields and its budget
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
    client: Client | None = None  # if its requests take another way


def probe(
    client: Client, model: str, tokenizer: Tokenizer, wanted: Input | None, body: Body, seconds: float, logprobs: bool
) -> Server:
    """Without `logprobs` it asks for none."""
    listed: list[dict[str, Any]] = []
    with suppress(Refused):
        listed = [entry for entry in client.call_within(seconds, "models").get("data") or () if isinstance(entry, dict)]
    own = next((entry for entry in listed if entry.get("id") == model), listed[0] if len(listed) == 1 else {})
    dialect = dialects.DIALECTS.get(str(own.get("owned_by")), dialects.GENERIC)
    models = (str(own.get("id")),) if own else ()
    max_length = own.get("max_model_len") or (own.get("meta") or {}).get("n_ctx")
    stated = stated_by(client, own, model, max_length)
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
        return Server(dialect, models, max_length, stated, "text", (count(reply) or 0) > len(ids), bool(scored))
    if wanted in (None, "chat") and ask("chat/completions", messages=(messages := [{"role": "user", "content": TEXT}])):
        scored = generated_logprobs(
            ask("chat/completions", messages=messages, logprobs=True, top_logprobs=1, temperature=0)
        )
        return Server(dialect, models, max_length, stated, "chat", logprobs=bool(scored))
    cause = refusals[-1] if refusals else "the server miscounted a prompt of ids"
    names = ", ".join(str(entry.get("id")) for entry in listed[:8])
    cure = f" It lists {names}: name one with --engine-arg served_model=NAME." if listed and model not in models else ""
    if "max_completion_tokens" in str(cause):
        cure = " Add --engine-arg budget_field=max_completion_tokens."
    raise UsageError(f"No request for {model} was accepted: {cause}.{cure}")


def generated_logprobs(reply: dict[str, Any] | None) -> list[Any]:
    """In either of the two shapes that servers use."""
    found = reply and (reply.get("choices") or [{}])[0].get("logprobs")
    if not isinstance(found, dict):
        return []
    return found.get("token_logprobs") or [step.get("logprob") for step in found.get("content") or ()]
