"""An OpenAI-style server on loopback. It solves needle tasks, or with `core` runs a real model."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.solvers import solve


class Stub:
    """`script` holds replies for the coming non-probe requests: a status, "drop", or a function of the normal reply."""

    def __init__(self, tokenizer, core=None, takes=("ids", "text", "chat"), owner="vllm", **behaviour):
        self.tokenizer, self.core, self.takes, self.owner, self.behaviour = tokenizer, core, takes, owner, behaviour
        self.requests, self.probes, self.script, self.keys = [], [], [], set()
        self.active = self.peak = 0
        self._lock = threading.Lock()
        stub = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                time.sleep(behaviour.get("listing_seconds", 0))
                listing = {"data": [{"id": "served", "owned_by": owner, "max_model_len": behaviour.get("window")}]}
                self.reply(200, behaviour.get("pages", {}).get(self.path, listing))

            def do_POST(self):
                stub.keys.add(self.headers.get("Authorization"))
                status, body = stub.handle(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
                if status != "drop":
                    self.reply(status, body)

            def reply(self, status, body):
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(body).encode())

            def log_message(self, *_):
                pass

        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server.server_port}/v1"
        threading.Thread(target=self.server.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self.server.shutdown()
        self.server.server_close()

    def generate(self, body):
        """lmdeploy's /generate, whose log-probabilities are pairs of a value and an id."""
        reply = self.complete(body, body["input_ids"], "ids")
        self.requests.append(body)
        text = reply["choices"][0]["text"]
        ids = self.tokenizer(text, add_special_tokens=False).input_ids
        pairs = [[-0.1, token] for token in ids] if body.get("return_logprob") else None
        info = reply["usage"] | {"finish_reason": {"type": "stop"}, "output_token_logprobs": pairs}
        return 200, {"text": text, "output_ids": ids, "meta_info": info}

    def handle(self, body):
        if "input_ids" in body:
            return self.generate(body)
        kind = "chat" if "messages" in body else "text" if isinstance(body["prompt"], str) else "ids"
        if kind not in self.takes:
            return 400, {"error": {"message": f"no {kind} here"}}
        if kind == "chat":
            variables = body.get("chat_template_kwargs", {})
            ids = self.tokenizer.apply_chat_template(body["messages"], add_generation_prompt=True, **variables)[
                "input_ids"
            ]
        else:
            ids = self.tokenizer(body["prompt"]).input_ids if kind == "text" else body["prompt"]
        if len(ids) < 30:  # a probe
            self.probes.append(body)
            return 200, self.complete(body, ids, kind)
        with self._lock:
            self.requests.append(body | {"ids": ids, "beside": self.active})
            self.active += 1
            self.peak = max(self.peak, self.active)
            step = self.script.pop(0) if self.script else self.behaviour.get("always", lambda reply: None)
        try:
            time.sleep(self.behaviour.get("seconds", 0))
            if not callable(step):
                return step, {"error": {"message": f"scripted {step} for {self.keys}"}}
            if len(ids) > self.behaviour.get("rejects_above", len(ids)):
                return 400, {"error": {"message": "the maximum context length is exceeded"}}
            reply = self.complete(body, ids[-self.behaviour.get("keeps", len(ids)) :], kind)
            step(reply)
            return 200, reply
        finally:
            with self._lock:
                self.active -= 1

    def complete(self, body, ids, kind):
        logprobs = None
        if self.core:
            options = {name: body[name] for name in ("top_p", "seed") if name in body}
            # As on a real server, what a request leaves out is neither greedy nor neutral.
            options |= {"temperature": body.get("temperature", 1.0), "penalty": body.get("repetition_penalty", 1.3)}
            options |= {"top_k": max(body.get("top_k", 5), 0), "least": body.get("min_tokens")}
            new, values, reason = self.core.generate(ids, body["max_tokens"], {2}, **options)
            if body.get("echo") and self.behaviour.get("echoes", True):
                rows = self.core.logits(ids).log_softmax(-1)
                values = [None, *(float(rows[i, token]) for i, token in enumerate(ids[1:])), *values]
            logprobs = (
                {"token_logprobs": values, "tokens": [self.tokenizer.decode([t]) for t in new]}
                if body.get("logprobs")
                else None
            )
            text = self.tokenizer.decode(new, skip_special_tokens=True)
        else:
            text, reason = solve(self.tokenizer.decode(ids)) or "0.", "stop"
            new = self.tokenizer(text, add_special_tokens=False).input_ids
            if "logprob" in self.behaviour and body.get("logprobs"):
                pieces = [self.tokenizer.decode([token]) for token in new]
                logprobs = {"token_logprobs": [self.behaviour["logprob"]] * len(new), "tokens": pieces}
        choice = {"message": {"content": text}} if kind == "chat" else {"text": text, "logprobs": logprobs}
        usage = {"prompt_tokens": len(ids), "completion_tokens": len(new)}
        return {"choices": [choice | {"finish_reason": reason}], "usage": usage}
