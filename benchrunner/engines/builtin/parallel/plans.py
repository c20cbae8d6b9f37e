"""TP by transformers' own tensor and expert plans, guarded against what they get wrong in silence."""

import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from benchrunner.engines.builtin.parallel.axes import Axes
from benchrunner.models.architectures import decoder_layers

# The dimension of a weight that each style cuts, and into how many pieces for each rank.
CUTS = {
    **dict.fromkeys(("colwise", "colwise_gather_output", "colwise_rep", "unit_colwise"), (-2, 1)),
    **dict.fromkeys(("rowwise", "rowwise_split_input", "rowwise_rep", "unit_rowwise"), (-1, 1)),
    "packed_colwise": (-2, 2),
    "packed_rowwise": (-1, 2),
    "grouped_gemm": (0, 1),
}
CUTTABLE_QUANTIZERS = ("fp8", "mxfp4")


def why_not(model: Any, quantization: dict[str, Any], tp: int, combined: bool) -> str | None:
    """`model` needs no weights. `combined` says that PP or CP comes on top."""
    if not hasattr(model, "ep_plan") or not hasattr(transformers.distributed.utils, "TransformersDeviceMesh"):
        return f"transformers {transformers.__version__} is too old to split this model; 5.27 can"
    if quantization and quantization.get("quant_method") not in CUTTABLE_QUANTIZERS:
        return f"its {quantization.get('quant_method')} weights cannot be cut"
    weights = {name: (weight, style) for name, weight, style in _planned(model)}
    if not weights:
        return "transformers has no plan to split its layers"
    if combined and any(style.startswith("unit_") for _, style in weights.values()):
        return "transformers' plan for it does not combine with --pp or --cp"
    return _uneven_heads(model, weights, tp) or next(_bad_cuts(weights, quantization, tp), None)


def apply(base: type, model: Any, axes: Axes, device: torch.device) -> tuple[type, dict[str, Any]]:
    """The class to load, and its options. transformers would take every rank for TP, so it is handed our grid."""
    from torch.distributed.device_mesh import init_device_mesh
    from transformers.distributed import DistributedConfig
    from transformers.distributed.utils import TransformersDeviceMesh

    tp = axes.tp.size
    ep = tp if _has_experts(model) else 1
    teams = axes.pp.size * axes.cp.size
    mesh = TransformersDeviceMesh(
        init_device_mesh(device.type, (teams, 1, 1, tp), mesh_dim_names=("pp", "dp_replicate", "fsdp", "tp")),
        init_device_mesh(device.type, (teams, 1, tp // ep, ep), mesh_dim_names=("pp", "dp_replicate", "efsdp", "ep")),
    )

    def prepare_distribute_model(config: Any, device_map: Any = None) -> tuple[Any, ...]:
        return config, device, mesh

    members = {"prepare_distribute_model": staticmethod(prepare_distribute_model), "__module__": base.__module__}
    return type(base.__name__, (base,), members), {"distributed_config": DistributedConfig(tp_size=tp, ep_size=ep)}


def _planned(model: Any) -> Iterator[tuple[str, torch.Tensor, str]]:
    """Each matrix of the decoder layers that the plans cut, with its style."""
    plan = model.tp_plan | (model.ep_plan if _has_experts(model) else {})
    in_layers = {id(weight) for layer in decoder_layers(model) or () for weight in layer.parameters()}
    for name, weight in model.named_parameters():
        pattern = _with_wildcards(name)
        style = plan.get(pattern) or plan.get(pattern.removesuffix(".weight"))
        if style in CUTS and weight.ndim > 1 and id(weight) in in_layers:
            yield name, weight, style


def _has_experts(model: Any) -> bool:
    """Having an expert plan does not show that: a family's dense models inherit the plan too."""
    return any(model.ep_plan.get(_with_wildcards(name)) == "grouped_gemm" for name, _ in model.named_parameters())


def _with_wildcards(name: str) -> str:
    return re.sub(r"\.\d+\.", ".*.", name)


def _uneven_heads(model: Any, weights: dict[str, tuple[torch.Tensor, str]], tp: int) -> str | None:
    config = model.config.get_text_config()
    for name, (weight, style) in weights.items():
        owner = model.get_submodule(name.rsplit(".", 2)[0])
        if style != "colwise" or not hasattr(owner, "is_causal"):
            continue
        # The projection's output stays on the rank, so each rank must get whole heads.
        width, heads = getattr(owner, "head_dim", None), config.num_attention_heads
        if heads % tp:
            return f"its {heads} attention heads do not divide by {tp}"
        if width and len(weight) % width == 0 and len(weight) // width % tp:
            return f"the {len(weight) // width} heads of {name} do not divide by {tp}"
    return None


def _bad_cuts(weights: dict[str, tuple[torch.Tensor, str]], quantization: dict[str, Any], tp: int) -> Iterator[str]:
    blocks = quantization.get("weight_block_size")
    inputs_are_split = {name.rsplit(".", 2)[0] for name, (_, style) in weights.items() if style.endswith("colwise")}
    for name, (weight, style) in weights.items():
        dim, pieces = CUTS[style]
        if weight.shape[dim] % (tp * pieces):
            yield f"{name} has {weight.shape[dim]} {'experts' if dim == 0 else 'features'}, which do not divide by {tp}"
        if blocks and dim != 0 and weight.shape[dim] % (tp * pieces * blocks[dim]):
            yield f"a cut through {name} would fall inside one of its FP8 blocks"
        if style == "rowwise" and name.rsplit(".", 2)[0] not in inputs_are_split:
            yield f"transformers' plan cuts {name}, but not what feeds it"
