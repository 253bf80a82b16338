"""Which format each matrix of a model gets. The recipes are the runner's; this tells them what each matrix is for."""

import logging
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from lowbit._native import Recipe, block_len, read_imatrix
from lowbit.torch._held import Held
from lowbit.torch._matrices import Matrix, find_matrices
from lowbit.torch._transformers.config import LowbitConfig
from lowbit.torch._transformers.model import count_weights

logger = logging.getLogger("lowbit")

# For a name within a layer: its role in a recipe, and its name in a GGUF file. The first match wins.
_ATTENTION = r"(?i:attn|attention).*\."
_ROLES = [
    (_ATTENTION + r"(q_proj|query|q|wq)$", "query_or_key", "attn_q"),
    (_ATTENTION + r"(k_proj|key|k|wk)$", "query_or_key", "attn_k"),
    (_ATTENTION + r"(v_proj|value|v|wv)$", "value", "attn_v"),
    (_ATTENTION + r"(qkv_proj|qkv|Wqkv|c_attn|query_key_value)$", "value", "attn_qkv"),
    (_ATTENTION + r"(o_proj|out_proj|c_proj|dense|o|wo)$", "attention_output", "attn_output"),
    (r"\b(router(\..*)?|gate|wg|shared_expert_gate)$", "router", "ffn_gate_inp"),
    (r"\b(down_proj|c_proj|fc2|fc_out|dense_4h_to_h|w2|wo|output_linear|output\.dense)$", "down", "ffn_down"),
    (r"\b(gate_proj|w1)$", "gate_or_up", "ffn_gate"),
    (r"\b(up_proj|gate_up_proj|c_fc|fc1|fc_in|dense_h_to_4h|w3|input_linear)$", "gate_or_up", "ffn_up"),
]
_FINAL_NORMS = ("norm", "ln_f", "norm_f", "final_layernorm", "final_layer_norm")
# A parameter that stays dense is worth a warning if it is at least this part of the model.
_LARGE_SHARE = 0.05


@dataclass(frozen=True)
class Choice:
    matrix: Matrix
    role: str
    wanted: str
    used: str
    importance: Any
    # Whether it is tied or the output matrix, and so must wait until the rest of the model has loaded.
    is_late: bool


class Plan:
    """`choices` has the matrices to encode, by the names of their parameters."""

    def __init__(self, model: Any, config: LowbitConfig) -> None:
        self.config, self.recipe = config, Recipe(config.format, config.pure)
        self.choices: dict[str, Choice] = {}
        self.fallbacks: list[Choice] = []
        matrices = {matrix.name: matrix for matrix in find_matrices(model)}
        for pattern in config.skip:
            if not any(matrix.matches([pattern]) for matrix in matrices.values()):
                logger.warning(
                    "lowbit: no layer's full name matches %r in skip; a glob such as '*.up_proj' may", pattern
                )
        imatrix = {} if config.imatrix is None else read_imatrix(config.imatrix)
        stacked_experts = max((m.shape[0] for m in matrices.values() if m.is_stack), default=0)
        decoder = set(model.get_decoder().modules())
        body = set(model.base_model.modules())

        for names in _tied_groups(model, matrices):
            group = [matrices.get(name) for name in names]
            if not all(matrix is not None and not self._is_kept(model, matrix) for matrix in group):
                continue
            tied = [matrices[name] for name in names]
            role, layer, gguf_names = _describe(model, tied, body)
            if role is None:
                continue
            proportions = proportions_of(model.config, layer, stacked_experts)
            wanted, used = self.recipe.formats(role, layer, tied[0].shape, **proportions)
            is_measured = layer is None or tied[0].module in decoder
            importance = _importance(imatrix, gguf_names, tied[0]) if is_measured else None
            is_late = role == "output" or len(tied) > 1
            choices = [Choice(matrix, role, wanted, used, importance, is_late) for matrix in tied]
            if used != wanted:
                self.fallbacks.append(choices[0])
            # A dense format that was not asked for by name would be no gain on the model's own type.
            if block_len(used) > 1 or used == str(self.recipe):
                self.choices |= {choice.matrix.name: choice for choice in choices}
        if imatrix and all(choice.importance is None for choice in self.choices.values()):
            raise ValueError(f"{config.imatrix}: the importance matrix has none of this model's tensors")

    def _is_kept(self, model: Any, matrix: Matrix) -> bool:
        """Whether the user skips it, or the architecture needs it in float32."""
        precise = set(model._keep_in_fp32_modules_strict or ())
        if matrix.parameter.dtype == torch.float16:
            precise |= set(model._keep_in_fp32_modules or ())
        return matrix.matches(self.config.skip) or any(f".{part}." in f".{matrix.name}." for part in precise)

    def encode(self, model: Any, choice: Choice, values: torch.Tensor, device: str) -> Held[Any]:
        importance = choice.importance
        if importance is None and choice.role == "output" and not self.config.pure:
            importance = _guessed_importance(model, choice.matrix.shape[-1])
        rotated = str(self.recipe).startswith("paro")
        return choice.matrix.encode(values, choice.used, device, self.config.activations, importance, rotated)

    def report(self, model: Any) -> None:
        """Logs the size that the model really has, and whatever did not get what the recipe wants."""
        weights = count_weights(model)
        size = model.get_memory_footprint(return_buffers=False)
        notes = []
        fallbacks = defaultdict(list)
        for choice in self.fallbacks:
            fallbacks[choice.wanted, choice.used if choice.matrix.name in self.choices else "dense"].append(choice)
        for (wanted, used), choices in fallbacks.items():
            notes.append(f"{wanted} fell back to {used}, since its blocks do not fit the rows of {_listed(choices)}")
        unmeasured = [
            c for c in self.choices.values() if c.importance is None and c.role not in ("embedding", "output")
        ]
        if self.config.imatrix is not None and unmeasured:
            notes.append(f"the importance matrix says nothing of {_listed(unmeasured)}")
        if self.config.imatrix is None and self.recipe.needs_imatrix:
            notes.append(
                f"{self.recipe} needs an importance matrix: make one with `lowbit imatrix`, and give it as imatrix"
            )
        dense: dict[str, int] = defaultdict(int)
        for name, parameter in model.named_parameters():
            dense[_in_any_layer(name)] += parameter.numel()
        notes += [
            f"{name} stays dense, and is {count / weights:.0%} of the weights"
            for name, count in dense.items()
            if count >= _LARGE_SHARE * weights
        ]
        summary = f"lowbit: {self.recipe} takes {8 * size / weights:.2f} bits a weight, {size / 2**20:.1f} MiB in all"
        logger.log(logging.WARNING if notes else logging.INFO, "%s", "\n  ".join([summary, *notes]))


def _in_any_layer(name: str) -> str:
    return re.sub(r"\.\d+\.", ".*.", name)


def _listed(choices: list[Choice]) -> str:
    names = dict.fromkeys(_in_any_layer(choice.matrix.name) for choice in choices)
    return f"{len(choices)} of the matrices ({', '.join(names)})"


def proportions_of(model_config: Any, layer: int | None, stacked_experts: int = 0) -> dict[str, int]:
    """What a recipe asks about the model around a layer's matrix. The heads can differ by layer, as in Gemma 4."""
    config = model_config.get_text_config(decoder=True)
    if config.is_heterogeneous:
        # A vision tower may have more layers.
        config = config.per_layer_config[min(layer or 0, config.num_hidden_layers - 1)]

    def size(name: str) -> int:
        value = getattr(config, name, None)
        return value if isinstance(value, int) else 0

    heads = size("num_attention_heads") or 1
    return {
        "layers": size("num_hidden_layers"),
        "query_heads_per_kv_head": heads // (size("num_key_value_heads") or heads),
        "experts": stacked_experts or size("num_experts") or size("num_local_experts"),
    }


def _tied_groups(model: Any, matrices: dict[str, Matrix]) -> list[list[str]]:
    """The names of each matrix and of the parameters that will be tied to it."""
    groups: dict[str, list[str]] = {}
    for target, source in model.all_tied_weights_keys.items():
        groups.setdefault(source, [source]).append(target)
    tied = {name for group in groups.values() for name in group}
    return [*groups.values(), *([name] for name in matrices if name not in tied)]


def _describe(model: Any, tied: list[Matrix], body: set[nn.Module]) -> tuple[str | None, int | None, list[str]]:
    """The role, the layer and the possible GGUF names of a matrix. One with no role stays dense."""
    modules = [matrix.module for matrix in tied]
    if model.get_output_embeddings() in modules:
        return "output", None, ["output.weight", "token_embd.weight"]
    matrix = tied[0]
    if matrix.is_embedding:
        return ("embedding" if _input_embeddings(model) in modules else None), None, []
    # A task's head is small, and is what fine-tuning trains.
    if matrix.module not in body:
        return None, None, []
    return describe_in_body(matrix.name, matrix.is_stack)


def describe_in_body(name: str, is_stack: bool) -> tuple[str, int | None, list[str]]:
    """The same for a matrix between the embedding and the head, by its parameter's name."""
    match = re.search(r"\.(\d+)\.(.*)", name.removesuffix(".weight"))
    if match is None:
        return "gate_or_up", None, []
    layer, inner = int(match[1]), match[2]
    for pattern, role, stem in _ROLES:
        if re.search(pattern, inner):
            suffixes = ["_shexp", ""] if "shared" in inner else ["_exps"] if is_stack else [""]
            return role, layer, [f"blk.{layer}.{stem}{suffix}.weight" for suffix in suffixes]
    return "gate_or_up", layer, []


def _input_embeddings(model: Any) -> nn.Module | None:
    try:
        return model.get_input_embeddings()
    except NotImplementedError:
        return None


def _importance(imatrix: dict[str, Any], gguf_names: list[str], matrix: Matrix) -> Any:
    name = next((name for name in gguf_names if name in imatrix), None)
    if name is None:
        return None
    columns = matrix.shape[-1]
    if len(imatrix[name]) not in (columns, matrix.shape[0] * columns if matrix.is_stack else columns):
        raise ValueError(
            f"the importance matrix is another model's: it has {len(imatrix[name])} values for {name},"
            f" but {matrix.name} is {list(matrix.shape)}"
        )
    return imatrix[name]


@torch.no_grad()
def _guessed_importance(model: Any, width: int) -> torch.Tensor | None:
    """The mean square of each channel after the last norm. In GPT-2 a few are hundreds of times the rest."""
    decoder = model.get_decoder()
    norm = next((getattr(decoder, name) for name in _FINAL_NORMS if getattr(decoder, name, None) is not None), None)
    weight = getattr(norm, "weight", None)
    if norm is None or weight is None or weight.shape != (width,):
        return None
    signs = torch.tensor([[1, -1], [-1, 1]], dtype=weight.dtype, device="cpu" if weight.is_meta else weight.device)
    squares = norm(signs.repeat(1, width)[:, :width]).float().square().mean(0)
    return squares if squares.isfinite().all() else None
