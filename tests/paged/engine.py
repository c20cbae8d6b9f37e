"""A small engine that really computes, and re-enacts the mechanism of one reported bug.

It has a paged cache of limited size, a prefix cache that holds generated tokens too and spills to a host tier, chunked
prefill, continuous batching and preemption. A fault is its row in `bugs.py` and the lines under `self.bug("NAME")`.
`counts` has how often those lines ran, which tells a fault that was never reached from one that was overlooked.
"""

import contextlib
import math
import queue
import threading
import traceback
from collections import Counter, OrderedDict
from itertools import takewhile
from operator import eq

import torch
import torch.nn.functional as F
import transformers as tf

from tests.paged.bugs import FAULTS
from tests.paged.models import KINDS

GRAPH_SIZES = (1, 2, 4, 8, 16)
CASCADE_REQUESTS, CASCADE_PREFIX = 8, 256  # from which on vLLM attends to a common prefix once
SCAN_CHUNK = 64


class Run:
    """One request. `done` of its tokens are in the cache, in `blocks`."""

    def __init__(self, ids, body, block):
        self.block = block
        self.tokens, self.size, self.body = list(ids), len(ids), body
        self.blocks, self.done, self.hit, self.cached, self.preempted = [], 0, 0, None, False
        self.long = self.state_from = self.error = None
        self.tops, self.prompt_tops, self.finished = [], [], threading.Event()
        self.scores_prompt = body.get("prompt_logprobs") is not None or bool(
            body.get("echo") and body.get("logprobs") is not None
        )

    @property
    def decoding(self):
        return self.done >= self.size and self.done == len(self.tokens) - 1

    def slots(self):
        return (torch.tensor(self.blocks)[:, None] * self.block + torch.arange(self.block)).flatten()

    def keys(self, end):
        """Of the blocks that begin before `end`: the hash of all that goes before, and their own tokens."""
        key = (self.body.get("cache_salt"), self.long)
        return [
            key := (hash(key), tuple(self.tokens[at : min(at + self.block, end)])) for at in range(0, end, self.block)
        ]


def rotate(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]


def merged(scores, split, misread):
    """Attention over the keys before `split` and over the others, weighed by their log-sum-exps as they are read."""
    parts = scores[..., :split], scores[..., split:]
    shares = misread(torch.stack([part.logsumexp(-1) for part in parts], -1)).softmax(-1)
    return torch.cat([part.softmax(-1) * shares[..., [n]] for n, part in enumerate(parts)], -1)


def top(scores, token, count):
    return {int(each): float(scores[each]) for each in [token, *scores.topk(count or 0).indices]}


class Engine:
    def __init__(self, folder, fault, dtype, sizes):
        self.sizes, self.block = sizes, sizes.block
        self.model = tf.AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype)).eval()
        config = self.config = self.model.config
        self.kind = KINDS[config.model_type]
        if fault and FAULTS[fault].kind != self.kind:
            raise ValueError(f"{folder} is not the kind of model that {fault} needs")
        self.fault, self.counts, self.inbox = fault, Counter(fault=0), queue.Queue()
        self.pool, self.host, self.cached, self.key_of = {}, OrderedDict(), {}, {}
        self.free, self.users = OrderedDict.fromkeys(range(sizes.cache // sizes.block)), Counter()
        self.waiting, self.running, self.decodes, self.spilled = [], [], [], []

    def bug(self, name, when=True):
        self.counts["fault"] += (fires := name == self.fault and bool(when))
        return fires

    # The cache

    def rows_of(self, block):
        return slice(block * self.block, (block + 1) * self.block)

    def copy_of(self, block):
        return {name: part[self.rows_of(block)].clone() for name, part in self.pool.items()}

    def fill(self, block, content):
        for name, rows in content.items():
            self.pool[name][self.rows_of(block)] = rows

    def spill(self, key, block):
        self.host[key] = self.copy_of(block)
        if len(self.host) > self.sizes.host // self.block:
            self.host.popitem(last=False)
        return self.host[key]

    def take(self, block=None):
        """That block, or else the free one that was used longest ago, whose content goes to the host."""
        if block is None and (key := self.key_of.pop(block := next(iter(self.free)), None)):
            del self.cached[key]
            self.counts["evicted"] += 1
            self.spilled.append(self.spill(key, block))
            if self.bug("torn_offload", len(self.spilled) % 2 == 0):  # two copies of one step race for one host block
                for name, rows in self.spilled[-1].items():
                    rows[self.block // 2 :] = self.spilled[-2][name][self.block // 2 :]
        self.free.pop(block, None)
        self.users[block] += 1
        return block

    def release(self, run):
        for block in reversed(run.blocks):
            self.users[block] -= 1
            if not self.users[block]:
                self.free[block] = None
                self.free.move_to_end(block, last=block in self.key_of)
        run.blocks, run.done = [], 0

    def publish(self, run):
        for key, block in zip(run.keys(run.done // self.block * self.block), run.blocks, strict=False):
            if key not in self.cached and block not in self.key_of:
                self.cached[key], self.key_of[block] = block, key

    def admit(self, run):
        run.long = self.kind == "longrope" and len(run.tokens) > self.config.original_max_position_embeddings
        for key in [] if run.scores_prompt and not run.tops else run.keys(len(run.tokens) - 1):
            if key in self.cached:
                run.blocks.append(self.take(self.cached[key]))
            elif content := self.host.get(key):
                run.blocks.append(self.take())
                self.fill(run.blocks[-1], content)
                self.counts["restored"] += 1
            else:
                self.reuse_part(run, key)
                break
            run.done += self.block
        while len(run.blocks) * self.block < len(run.tokens):
            run.blocks.append(self.take())
        run.hit, run.cached = run.done, run.done if run.cached is None else run.cached

    def reuse_part(self, run, key):
        """A dense model also reuses the start of a block, from a copy."""
        near = [
            (len(list(takewhile(bool, map(eq, other[1], key[1])))), block)
            for other, block in self.cached.items()
            if other[0] == key[0]
        ]
        size, source = max(near, default=(0, None))
        if size and self.kind == "dense":
            content = self.copy_of(source)
            if self.bug("partial_block_not_copied"):  # the copy is made in a pool that the model does not read
                content = {}
            run.blocks.append(self.take())
            self.fill(run.blocks[-1], content)
            run.done += size

    def paged(self, name, new, slots):
        """Stores the rows of the last positions, and returns those of all."""
        if name not in self.pool:
            self.pool[name] = new.new_zeros(self.sizes.cache, *new.shape[1:])
        past = self.pool[name][slots[: -len(new)]]
        self.pool[name][slots[-len(new) :]] = new
        return torch.cat([past, new])

    # The model

    def forward(self, run, ids):
        body, at = self.model.model, torch.arange(run.done, run.done + len(ids))
        slots, hidden = run.slots()[: run.done + len(ids)], body.embed_tokens(torch.tensor(ids))
        reach = torch.tensor(
            [self.config.max_position_embeddings - 1 if run.long else 0]
        )  # LongRoPE goes by the farthest
        cos, sin = (part[0, :-1] for part in body.rotary_emb(hidden, torch.cat([at, reach])[None]))
        for number, layer in enumerate(body.layers):
            x = layer.input_layernorm(hidden)
            if getattr(layer, "mamba", None):
                hidden = hidden + self.recurrent(run, number, layer.mamba, x, slots)
            else:
                hidden = hidden + self.attention(run, number, layer.self_attn, x, at, slots, cos, sin)
            hidden = hidden + (getattr(layer, "mlp", None) or layer.shared_mlp)(layer.post_attention_layernorm(hidden))
        return body.norm(hidden)

    def attention(self, run, number, module, x, at, slots, cos, sin):
        heads, behind = self.config.num_attention_heads, at[:, None] - torch.arange(len(slots))
        seen = behind >= 0
        if self.kind == "sparse":
            q, k, v, seen = self.latent(number, module, x, slots, cos, sin, seen)
        else:
            fused = (
                module.qkv_proj(x)
                if self.kind == "longrope"
                else torch.cat([module.q_proj(x), module.k_proj(x), module.v_proj(x)], -1)
            )
            q, k, v = fused.view(len(x), -1, module.head_dim).split([heads, *[self.config.num_key_value_heads] * 2], 1)
            q, k = rotate(q, cos, sin), rotate(k, cos, sin)
        if self.kind == "windowed" and self.config.layer_types[number] == "sliding_attention":
            window = self.config.sliding_window
            if self.bug("window_ignored", len(slots) > window):
                window = len(slots)
            if self.bug("window_short_by_one", run.decoding and len(slots) >= window):  # a radius taken for a width
                window -= 1
            seen &= behind < window
        k, v = (
            self.paged((name, number), new, slots).repeat_interleave(heads // new.shape[1], 1)
            for name, new in (("k", k), ("v", v))
        )
        scores = (torch.einsum("qhd,khd->hqk", q.float(), k.float()) * module.scaling).masked_fill_(~seen, -torch.inf)
        weights = scores.softmax(-1)
        if self.bug("lse_in_base_2", run.done and not run.decoding):
            weights = merged(scores, run.done, lambda sums: sums / math.log(2))
        if self.bug("cascade_lse_layout", run.decoding and self.common_prefix):  # one head's sum is read for another's
            weights = merged(scores, self.common_prefix, lambda sums: sums.roll(1, 0))
        if self.bug("empty_context_merge", not run.done and any(self.prefills.values())):  # its empty sum is +inf
            weights = torch.zeros_like(weights)
        return module.o_proj(torch.einsum("hqk,khd->qhd", weights, v.float()).flatten(1).to(x.dtype))

    def latent(self, number, module, x, slots, cos, sin, seen):
        """Latent attention, whose indexer chooses the keys that each query reads."""
        rope, low, index = module.qk_rope_head_dim, module.q_a_layernorm(module.q_a_proj(x)), module.indexer

        def paired(part):
            return rotate(torch.cat([part[..., 0::2], part[..., 1::2]], -1), cos, sin)

        def halved(part):
            return torch.cat([rotate(part[..., :rope], cos, sin), part[..., rope:]], -1)

        q, packed = module.q_b_proj(low).view(len(x), module.num_heads, -1), module.kv_a_proj_with_mqa(x)
        kv = module.kv_b_proj(module.kv_a_layernorm(packed[:, :-rope])).view(len(x), module.num_heads, -1)
        k = torch.cat(
            [kv[..., : module.qk_nope_head_dim], paired(packed[:, None, -rope:]).expand(-1, module.num_heads, -1)], -1
        )
        keys = self.paged(("index", number), halved(index.k_norm(index.wk(x))[:, None])[:, 0], slots)
        if self.bug("indexer_layout", len(keys) > index.index_topk):  # blocks are written by token, and read by channel
            whole = len(keys) // self.block * self.block
            keys[:whole] = keys[:whole].view(-1, keys.shape[1], self.block).transpose(1, 2).reshape(whole, -1).clone()
        if len(keys) > index.index_topk:
            fits = (halved(index.wq_b(low).view(len(x), index.n_heads, -1)).float() @ keys.float().T).relu()
            ranks = torch.einsum("qh,qhk->qk", index.weights_proj(x).float(), fits).masked_fill(~seen, -torch.inf)
            seen = seen & torch.zeros_like(seen).scatter(1, ranks.topk(index.index_topk).indices, True)
        return torch.cat([q[..., :-rope], paired(q[..., -rope:])], -1), k, kv[..., module.qk_nope_head_dim :], seen

    def recurrent(self, run, number, module, x, slots):
        """A Mamba-2 layer. The state after each token is kept in that token's slot."""
        gate, mixed, step = module.in_proj(x).split([module.intermediate_size, module.conv_dim, module.num_heads], -1)
        if ("state", number) not in self.pool:
            self.pool["state", number] = torch.zeros(
                self.sizes.cache, module.num_heads, module.head_dim, module.ssm_state_size
            )
            self.pool["tail", number] = x.new_zeros(self.sizes.cache, module.conv_dim, module.conv_kernel_size - 1)
        states, tails = self.pool["state", number], self.pool["tail", number]
        source = run.state_from if run.state_from is not None else slots[run.done - 1] if run.done else None
        if self.bug(
            "one_token_stale_state", not run.done and len(x) == 1
        ):  # taken for a decode step, so nothing is cleared
            source = slots[0]
        state, tail = (
            torch.zeros_like(part[0]) if source is None else part[source].clone() for part in (states, tails)
        )
        mixed = torch.cat([tail, mixed.T], 1)
        tails[slots[run.done :]] = mixed[:, 1:].unfold(1, tail.shape[1], 1).transpose(0, 1)
        mixed = F.silu(F.conv1d(mixed[None], module.conv1d.weight, module.conv1d.bias, groups=module.conv_dim))[
            0
        ].T.float()
        values, write, read = mixed.split([module.intermediate_size, module.ssm_state_size, module.ssm_state_size], -1)
        values, step = values.reshape(len(x), module.num_heads, -1), F.softplus(step + module.dt_bias).float()
        kept, added = (
            (-module.A_log.float().exp() * step).exp(),
            (values * step[..., None])[..., None] * write[:, None, None],
        )
        after = torch.stack([state := state * keep[:, None, None] + add for keep, add in zip(kept, added, strict=True)])
        states[slots[run.done :]] = after
        # The states that later hits start from are looked up on the whole batch's grid of chunks.
        ends = [at for at in range(len(x) - 1) if (run.done + at + 1) % self.block == 0]
        if self.bug("batch_state_misplaced", ends and self.prefilled % SCAN_CHUNK):
            states[slots[run.done :][ends]] = after[[max(at - self.prefilled % SCAN_CHUNK, 0) for at in ends]]
        out = torch.einsum("thdn,tn->thd", after, read) + values * module.D.float()[:, None]
        return module.out_proj(module.norm(out.flatten(1), gate).to(x.dtype))

    # The scheduler

    def set_back(self, run):
        self.release(run)
        self.running.remove(run)
        self.waiting.insert(0, run)

    def step(self):
        self.spilled = []
        for run in list(self.running):
            if (
                self.kind == "longrope"
                and not run.long
                and len(run.tokens) > self.config.original_max_position_embeddings
            ):
                if self.bug("longrope_stale_keys"):  # the factors switch, and the keys so far stay as they were rotated
                    run.long = True
                    continue
                self.set_back(run)
        for run in list(self.running):
            while run in self.running and len(run.blocks) * self.block < len(run.tokens):
                if self.free:
                    run.blocks.append(self.take())
                else:
                    self.running[-1].preempted = True
                    self.counts["preempted"] += 1
                    self.set_back(self.running[-1])
        while self.waiting and sum(len(run.tokens) - run.done for run in self.running) < self.sizes.chunk:
            if len(self.free) * self.block < len(self.waiting[0].tokens):
                break
            self.running.append(self.waiting.pop(0))
            self.admit(self.running[-1])
        self.decodes, budget = [run for run in self.running if run.decoding], self.sizes.chunk
        if self.bug("padded_row_state", self.decodes and len(self.decodes) not in GRAPH_SIZES):
            self.forward(victim := self.decodes[0], [0])  # a padding row shares the state of a live request
            victim.state_from = victim.slots()[victim.done]
        work = {}
        for run in self.running:
            if ids := run.tokens[run.done : run.done + budget]:
                budget -= len(ids)
                work[run] = ids
        self.prefills, self.prefilled = {run: run.done for run in work if not run.decoding}, 0
        tables = zip(*(run.blocks for run in self.running), strict=False)
        common = self.block * len(list(takewhile(lambda blocks: len(set(blocks)) == 1, tables)))
        self.common_prefix = common if len(self.running) >= CASCADE_REQUESTS and common >= CASCADE_PREFIX else 0
        for run, ids in work.items():
            self.advance(run, ids)
            self.prefilled += len(ids) if run in self.prefills else 0

    def advance(self, run, ids):
        body, start = run.body, run.done
        if self.bug(
            "resume_loses_output", run.preempted and not run.decoding
        ):  # placeholders stand for what it generated
            ids = [token if at < run.size else 0 for at, token in enumerate(ids, start)]
        hidden = self.forward(run, ids)
        if self.bug("lone_token_after_hit", len(ids) == 1 and 0 < start == run.hit and start % SCAN_CHUNK == 0):
            hidden = torch.zeros_like(hidden)  # a kernel for one row returns nothing usable
        self.counts["computed"] += len(ids)
        run.done, run.state_from = start + len(ids), None
        self.publish(run)
        for at in range(len(run.prompt_tops), min(run.done, run.size - 1)) if run.scores_prompt else ():
            scores, token = self.model.lm_head(hidden[at - start]).float().log_softmax(-1), run.tokens[at + 1]
            count = max(body.get("prompt_logprobs") or 0, body.get("logprobs") or 0)
            run.prompt_tops.append((top(scores, token, count), int((scores >= scores[token]).sum())))
        if run.done < len(run.tokens):
            return
        scores, end = self.model.lm_head(hidden[-1]).float().log_softmax(-1), self.config.eos_token_id
        best, second = scores.topk(2).indices.tolist()
        run.tokens.append(token := second if best == end and len(run.tops) < (body.get("min_tokens") or 0) else best)
        run.tops.append(top(scores, token, body.get("logprobs")))
        run.stopped = token == end and not body.get("ignore_eos")
        if run.stopped or len(run.tops) >= body.get("max_tokens", 16):
            if self.bug(
                "unwritten_last_token", len(run.tokens) % self.block == 0
            ):  # no step has filled the block's last slot
                self.spill(run.keys(len(run.tokens))[-1], run.blocks[-1])
            self.release(run)
            self.running.remove(run)
            run.finished.set()

    @torch.no_grad()
    def serve(self):
        while True:
            idle = not (self.running or self.waiting)
            with contextlib.suppress(queue.Empty):
                self.waiting.append(self.inbox.get(idle))
                while True:  # requests that come within 15 ms of one another start together
                    self.waiting.append(self.inbox.get(idle, 0.015))
            if None in self.waiting:
                return
            try:
                self.step()
            except Exception as error:
                traceback.print_exc()
                for run in self.running + self.waiting:
                    self.release(run)
                    run.error = repr(error)
                    run.finished.set()
                self.running, self.waiting = [], []
