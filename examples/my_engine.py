"""An in-house engine. From this folder: benchrunner passkey --engine my_engine:MyEngine"""

import torch
from transformers import AutoModelForCausalLM

from benchrunner.engines.protocol import Facts, Launch
from benchrunner.types import Completion


class MyEngine:
    launch = Launch.ONE_PROCESS  # or ALL_RANKS, if every rank loads a share and is then called alike

    def __init__(self, settings):  # must be cheap: settings.model, .dtype, .layout, .args, ...
        self.settings = settings

    def facts(self):
        return Facts(version="my-engine 1.0", max_length=self.settings.args.get("window", 8192))

    def weights_identity(self):  # a hash of the checkpoint lets runs resume without --resume
        return None

    def load(self, group):  # group.rank, .size, .place.local_rank, .rendezvous()
        self.model = AutoModelForCausalLM.from_pretrained(self.settings.model, dtype=torch.float32)

    def generate(self, requests):
        completions = []
        for request in requests:
            budget = request.max_new_tokens
            output = self.model.generate(torch.tensor([request.ids]), max_new_tokens=budget, do_sample=False)
            new = tuple(output[0, len(request.ids) :].tolist())  # never the prompt, which holds the answer
            completions.append(Completion(new, "length" if len(new) == budget else "stop"))
        return completions

    def close(self):
        self.model = None
