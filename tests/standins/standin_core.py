"""What the stand-ins for GPU libraries compute with: a real model, run plainly. `CALLS` logs how they were used."""

import json
import os
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

CALLS = []


def quirk(name):
    """A trouble that a test asks for, through STANDIN_QUIRKS."""
    return json.loads(os.environ.get("STANDIN_QUIRKS", "{}")).get(name)


class Core:
    def __init__(self, folder):
        self.model = AutoModelForCausalLM.from_pretrained(Path(folder), dtype=torch.float32)
        self.window = self.model.config.max_position_embeddings

    @torch.no_grad()
    def logits(self, ids, padding=0):
        """Padded vocabulary columns hold large values, so that failing to drop them shows."""
        return torch.nn.functional.pad(self.model(torch.tensor([list(ids)])).logits[0], (0, padding), value=50.0)

    def generate(self, ids, budget, ends, *, temperature=0, top_k=0, top_p=1.0, penalty=1.0, seed=None, least=0):
        """(new ids, their log-probabilities, "stop" or "length")"""
        rng, new, logprobs = torch.Generator(), [], []
        rng.seed() if seed is None else rng.manual_seed(seed)
        while len(new) < budget:
            row = self.logits([*ids, *new])[-1]
            raw, seen = row.log_softmax(-1), sorted({*ids, *new})
            row[seen] = torch.where(row[seen] > 0, row[seen] / penalty, row[seen] * penalty)
            if len(new) < (least or 0):
                row[list(ends)] = -torch.inf
            if temperature and top_k != 1:
                row = TemperatureLogitsWarper(float(temperature))(None, row[None])
                row = TopPLogitsWarper(top_p or 1.0)(None, TopKLogitsWarper(top_k or row.shape[1])(None, row))
                new.append(int(torch.multinomial(row[0].softmax(-1), 1, generator=rng)))
            else:
                new.append(int(row.argmax()))
            logprobs.append(float(raw[new[-1]]))
            if new[-1] in ends:
                return new, logprobs, "stop"
        return new, logprobs, "length"

    def search(self, ids, budget, beams):
        return self.model.generate(torch.tensor([ids]), num_beams=beams, max_new_tokens=budget)[0].tolist()
