"""lmdeploy's /generate, which takes and returns the token ids that its /v1/completions does not."""

from typing import Any

from benchrunner.engines.openai.client import Client, Refused

PASSED_ON = ("max_tokens", "stop", "temperature", "repetition_penalty", "top_p", "top_k", "min_p")


class GenerateClient(Client):
    """It answers in the shape of a completion."""

    def call(self, path: str, body: dict[str, Any] | None = None) -> Any:
        assert body
        request = {"input_ids": body["prompt"], **{name: body[name] for name in PASSED_ON if name in body}}
        if count := body.get("logprobs"):
            request |= {"return_logprob": True, "top_logprobs_num": count}
        reply = super().call("/generate", request)
        if not isinstance(info := reply.get("meta_info"), dict):
            raise Refused("the server's /generate is not lmdeploy's")
        chosen = info.get("output_token_logprobs") or ()
        listed = info.get("output_top_logprobs") or [()] * len(chosen)
        steps = [
            {"id": token, "logprob": logprob, "top_logprobs": [{"id": other, "logprob": value} for value, other in top]}
            for (logprob, token), top in zip(chosen, listed, strict=True)
        ]
        choice = {
            "text": reply.get("text"),
            "token_ids": reply.get("output_ids"),
            "finish_reason": (info.get("finish_reason") or {}).get("type"),
            "logprobs": {"content": steps},
        }
        return {"choices": [choice], "usage": info}
