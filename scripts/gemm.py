"""How many times faster than torch.nn.Linear the layers of engines/builtin/gemm.py run on this CPU.

python -m scripts.gemm

It measures CPU time on one thread, and the two take turns, so other work on the machine hardly moves the ratios.
"""

import copy
import time
from statistics import median

import torch

from benchrunner.engines.builtin import gemm

# (inputs, outputs) of the projections in one layer of the default model: q, k, v, o, gate, up and down.
SHAPES = [(576, 576), (576, 192), (576, 192), (576, 576), (576, 1536), (576, 1536), (1536, 576)]
# Tokens in a pass, and the layers that it goes through. Decoding needs enough of them to overflow the CPU's cache.
PASSES = {"decode": (1, 10), "batch of 8": (8, 10), "prefill": (512, 1)}
KERNELS = {gemm.WidenedLinear: torch.bfloat16, gemm.DnnLinear: torch.float32, gemm.PackedLinear: torch.float32}
ROUNDS = 9


def cpu_seconds(projections: list[torch.nn.Linear], inputs: list[torch.Tensor]) -> float:
    started = time.process_time()
    for projection, rows in zip(projections, inputs, strict=True):
        projection(rows)
    return time.process_time() - started


def speedup(kernel: type, dtype: torch.dtype, tokens: int, layers: int) -> float:
    plain = [torch.nn.Linear(*shape, bias=False, dtype=dtype) for shape in SHAPES * layers]
    tuned = copy.deepcopy(plain)
    for projection in tuned:
        projection.__class__ = kernel
    inputs = [torch.randn(tokens, projection.in_features, dtype=dtype) for projection in plain]
    for projections in (plain, tuned):  # a first call also sets the kernel up
        cpu_seconds(projections, inputs)
    return median(cpu_seconds(plain, inputs) / cpu_seconds(tuned, inputs) for _ in range(ROUNDS))


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    print(f"torch {torch.__version__}, {torch.backends.cpu.get_cpu_capability()}")
    for kernel, dtype in KERNELS.items():
        for name, (tokens, layers) in PASSES.items():
            print(f"{kernel.__name__}, {name}: {speedup(kernel, dtype, tokens, layers):.2f} times as fast")
