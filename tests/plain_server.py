"""A loopback completions server on plain transformers. It shares no code with the reference's runner."""

import json
import sys
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from transformers import AutoConfig, AutoTokenizer

from benchrunner.models.architectures import auto_class


@dataclass(frozen=True)
class At:
    """Where a fault is, when it is handed a step's logits."""

    request: int
    prompt: int  # its size
    step: int
    together: bool


class PlainServer:
    """It `gives` ids, pieces of text with their log-probabilities, or text alone.

    `fault(logits, at)` changes a step's logits, and `edit(choice, body)` a finished reply.
    """

    def __init__(self, folder, dtype="float32", gives="ids", fault=None, edit=None, owner=None, samples=True):
        kind = auto_class(AutoConfig.from_pretrained(folder))
        self.model = kind.from_pretrained(folder, dtype=getattr(torch, dtype)).eval()
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.gives, self.fault, self.edit, self.samples = gives, fault, edit, samples
        listed = {"id": str(folder), "owned_by": owner or ("vllm" if gives == "ids" else "other")}
        self.pages = {"/v1/models": {"data": [listed]}}
        self.meeting_s = 0.002  # that each request waits, so that those which were sent together meet
        self.requests, self.waiting, self.lock = [], [], threading.Lock()

    def with_fp8_activations(self):
        """As a GPU serves such a checkpoint: each group of 16 inputs is scaled and rounded."""

        def rounded(module, args):
            groups = args[0].float().unflatten(-1, (-1, 16))
            scale = groups.abs().amax(-1, keepdim=True).clamp(min=1e-9) / 448
            inputs = (groups / scale).to(torch.float8_e4m3fn).float() * scale
            return inputs.flatten(-2).to(args[0].dtype), *args[1:]

        for name, module in self.model.named_modules():
            if name.endswith(("_proj", ".experts")):
                module.register_forward_pre_hook(rounded)
        return self

    def complete(self, body):
        if body.get("echo"):
            return None
        self.waiting.append(company := {"together": False, "thread": threading.get_ident()})
        if len(waiting := list(self.waiting)) > 1:  # all of them, or the order of the threads would decide
            for other in waiting:
                other["together"] = True
        time.sleep(self.meeting_s)
        with self.lock:
            self.requests.append(body)
            ids, scores = self.generate(body, company["together"])
            self.waiting.remove(company)
            choice = self.choice(body, ids, scores)
        if self.edit:
            self.edit(choice, body)
        return {"choices": [choice], "usage": {"prompt_tokens": len(body["prompt"])} | choice.pop("usage")}

    @torch.inference_mode()
    def generate(self, body, together):
        ids, scores, new, cache = [], [], body["prompt"], None
        generator = torch.Generator().manual_seed(body.get("seed") or 0)
        while len(ids) < body["max_tokens"] and ids[-1:] != [self.tokenizer.eos_token_id]:
            output = self.model(torch.tensor([new]), cache=cache, use_cache=True, logits_to_keep=1)
            logits, cache = output.logits[0, -1].float(), output.cache
            if self.fault:
                logits = self.fault(logits, At(len(self.requests), len(body["prompt"]), len(ids), together))
            scores.append(logits.log_softmax(-1))
            if body.get("temperature") and self.samples:
                new = torch.multinomial(logits.softmax(-1), 1, generator=generator).tolist()
            else:
                new = [int(logits.argmax())]
            ids += new
        return ids, scores

    def choice(self, body, ids, scores):
        def name(token):
            return f"token_id:{token}" if self.gives == "ids" else self.tokenizer.decode([token])

        choice = {
            "text": self.tokenizer.decode(ids, skip_special_tokens=True),
            "finish_reason": "stop" if ids[-1] == self.tokenizer.eos_token_id else "length",
            "usage": {"completion_tokens": len(ids)},
        }
        if self.gives == "ids":
            choice["token_ids"] = ids
        if self.gives != "text" and (count := body.get("logprobs")):
            likeliest = [row.topk(count).indices.tolist() for row in scores]
            choice["logprobs"] = {
                "tokens": list(map(name, ids)),
                "token_logprobs": [float(row[token]) for row, token in zip(scores, ids, strict=True)],
                "top_logprobs": [
                    {name(token): float(row[token]) for token in tokens}
                    for row, tokens in zip(scores, likeliest, strict=True)
                ],
            }
        return choice

    @contextmanager
    def serving(self, port=0):
        """Yields the keywords that point the API at it."""
        server = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                self.reply(server.pages.get(self.path))

            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                self.reply(server.complete(body) if self.path == "/v1/completions" else None)

            def reply(self, content):
                self.send_response(404 if content is None else 200)
                self.end_headers()
                self.wfile.write((content if isinstance(content, str) else json.dumps(content)).encode())

            def log_message(self, *_):
                pass

        class Listener(ThreadingHTTPServer):
            request_queue_size = 64

        with Listener(("127.0.0.1", port), Handler) as listener:
            threading.Thread(target=listener.serve_forever, args=(0.02,), daemon=True).start()
            try:
                url, (listed,) = f"http://127.0.0.1:{listener.server_port}/v1", self.pages["/v1/models"]["data"]
                yield {"engine": "openai", "base_url": url, "model": listed["id"]}
            finally:
                listener.shutdown()


if __name__ == "__main__":  # FOLDER PORT SECONDS, which each request takes at least
    plain = PlainServer(sys.argv[1])
    plain.meeting_s = float(sys.argv[3])
    with plain.serving(int(sys.argv[2])):
        threading.Event().wait()
