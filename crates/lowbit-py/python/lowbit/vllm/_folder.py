"""The tensors of a folder, with those of each quantized weight put together as a `Matrix`."""

import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

import lowbit
from lowbit._native import ModuleReader, block_len, row_bytes
from lowbit.torch._held import STATE_KEYS, format_in, required_keys, rotation_in
from lowbit.torch._rotation import ROTATION_KEYS
from lowbit.torch._transformers.plan import describe_in_body, proportions_of
from lowbit.vllm._matrix import DENSE_FORMATS, DenseMatrix, Matrix, StoredMatrix
from lowbit.vllm._settings import PAROQUANT, Settings

Tensors = Iterator[tuple[str, Tensor | Matrix]]

_MODULE_KEYS = ("qweight", "qzeros", "scales", "qweight_hi", "qzeros_hi", "weight", "weight_scale")
_EMBEDDING = r"(^|\.)(embed_tokens|embed_in|wte|word_embeddings)\.weight$"
_HEAD = r"(^|\.)(lm_head|embed_out)\.weight$"
_STACK = r"\.(experts\.(gate_up|gate|up|down)_proj|(input|output)_linear\.weight)$"
_ONE_EXPERT = r"\.experts\.\d+\."
_BESIDE_THE_TEXT_MODEL = r"(^|\.)(visual|vision\w*|audio\w*|multi_modal_projector)\."


def read_folder(
    folder: str, tensors: dict[str, Tensor], scheme: dict[str, Any], config: Any, settings: Settings
) -> Tensors:
    """`tensors` are all of the folder's, `scheme` is its `quantization_config`, and `config` is its model's."""
    method = scheme.get("quant_method")
    if method is None and not any(name.endswith(".blocks") for name in tensors):
        return _encoded(tensors, config, settings)
    settings.require_no_recipe()
    matrices = _take_modules(folder, tensors, method) if method in ("awq", *PAROQUANT) else _take_states(tensors)
    return iter(sorted({**tensors, **matrices}.items()))


def is_transposed(name: str, config: Any) -> bool:
    """Whether a dense checkpoint has this matrix as `[K, N]`."""
    return config.model_type == "gpt2" and re.search(r"\.c_(attn|proj|fc)\.weight$", name) is not None


def _take_states(tensors: dict[str, Tensor]) -> dict[str, Matrix]:
    """Takes out the weights that `save_pretrained` wrote."""
    matrices: dict[str, Matrix] = {}
    for name in [key.removesuffix(".blocks") for key in tensors if key.endswith(".blocks")]:
        state = {key: tensors.pop(f"{name}.{key}") for key in STATE_KEYS if f"{name}.{key}" in tensors}
        for key in set(required_keys(state)) - state.keys():
            raise ValueError(f"the folder has no tensor {name}.{key}")
        blocks, format, arrays = state["blocks"], format_in(state), rotation_in(state)
        count, rest = divmod(blocks.shape[-1], row_bytes(format, block_len(format)))
        # A stack's blocks have a first dimension of one.
        if rest or (blocks.ndim != 2 and blocks.shape[:-3] != (1,)):
            raise ValueError(f"{name}.blocks is {list(blocks.shape)}, which is no matrix or stack in {format}")
        shape = (*blocks.shape[-3:-1], count * block_len(format))
        rotation = None if arrays is None else lowbit.Rotation(*arrays)
        matrices[name] = StoredMatrix(name, shape, format, blocks.detach, rotation)
    return matrices


def _take_modules(folder: str, tensors: dict[str, Tensor], method: str) -> dict[str, Matrix]:
    """Takes out the modules of AWQ or ParoQuant."""
    reader = ModuleReader(folder)

    @cache
    def take_rotation(prefix: str) -> lowbit.Rotation:
        for key in [prefix + key for key in ROTATION_KEYS if prefix + key not in tensors]:
            raise ValueError(f"the folder has no tensor {key}")
        scales, pairs, theta = (tensors.pop(prefix + key) for key in ROTATION_KEYS)
        return lowbit.Rotation(scales.flatten(), pairs, theta)

    matrices: dict[str, Matrix] = {}
    mark = ".weight_scale" if method == "paroquant_mxfp4" else ".qweight"
    for module in [key.removesuffix(mark) for key in tensors if key.endswith(mark)]:
        own = {key: tensors.pop(f"{module}.{key}") for key in _MODULE_KEYS if f"{module}.{key}" in tensors}
        if "qweight" in own:
            inputs, words = own["qweight"].shape
            format, shape = "int5" if "qweight_hi" in own else "int4", (8 * words, inputs)
        else:
            outputs, groups = own["weight_scale"].shape
            format, shape = "mxfp4", (outputs, groups * block_len("mxfp4"))
        rotation = take_rotation(_rotation_prefix(module)) if method in PAROQUANT else None
        name = f"{module}.weight"
        matrices[name] = StoredMatrix(name, shape, format, partial(reader.blocks, module, format, shape), rotation)
    return matrices


def _rotation_prefix(module: str) -> str:
    """A layer's experts have two rotations between them."""
    expert = re.fullmatch(r"(.*\.experts\.)\d+\.(\w+)", module)
    if expert is None:
        return f"{module}."
    return f"{expert[1]}{'down' if expert[2] in ('down_proj', 'w2') else 'gate_up'}_weight_"


def _encoded(tensors: dict[str, Tensor], config: Any, settings: Settings) -> Tensors:
    """Gives each matrix of a dense folder the format that the recipe has for it."""
    recipe, vllm_ties = settings.recipe, getattr(config, "tie_word_embeddings", False)
    tied = _tied_names(tensors, vllm_ties)
    skipped = _matching({*tensors, *tied}, settings.skip)
    if skipped & tied:
        skipped |= tied
    shared: Matrix | None = None
    for name, tensor in tensors.items():
        place = None if name in skipped else _place(name, tensor, name in tied)
        if place is not None:
            values = tensor.mT if is_transposed(name, config) else tensor
            role, layer = place
            # A recipe knows experts as stacks.
            shape = (1, *values.shape) if re.search(_ONE_EXPERT, name) else values.shape
            _, format = recipe.formats(role, layer, shape, **proportions_of(config, layer))
            if block_len(format) > 1:
                matrix: Matrix = DenseMatrix(name, values, format)
                if name in tied and not vllm_ties:
                    # Layers that are given the same matrix share one packed copy.
                    matrix = shared = shared or matrix
                yield name, matrix
                continue
        yield name, tensor


def _tied_names(tensors: dict[str, Tensor], vllm_ties: bool) -> set[str]:
    """The names of a tied embedding and of its head, which the folder need not store."""
    names = [name for name in tensors if not re.search(_BESIDE_THE_TEXT_MODEL, name)]
    embeddings = [name for name in names if re.search(_EMBEDDING, name)]
    head = next((name for name in names if re.search(_HEAD, name)), "lm_head.weight")
    if not vllm_ties:
        # vLLM unties a model whose safetensors have a head, so then only the values tell.
        alike = [name for name in embeddings if head in tensors and tensors[name].dtype == tensors[head].dtype]
        embeddings = [name for name in alike if torch.equal(tensors[name], tensors[head])]
    return {*embeddings, head} if embeddings else set()


def _matching(names: set[str], patterns: Sequence[str]) -> set[str]:
    """The names that the globs of `skip` match. Each glob must match one."""
    found = set()
    for pattern in patterns:
        matches = {name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.weight")}
        if not matches:
            raise ValueError(f"no tensor's full name matches {pattern!r} in skip; a glob such as '*.up_proj' may")
        found |= matches
    return found


def _place(name: str, tensor: Tensor, is_tied: bool) -> tuple[str, int | None] | None:
    """A tensor's role in a recipe and its layer, unless it stays dense."""
    is_stack = tensor.ndim == 3 and re.search(_STACK, name) is not None
    is_matrix = tensor.ndim == 2 and name.endswith(".weight")
    if not (is_stack or is_matrix) or tensor.dtype not in DENSE_FORMATS or re.search(_BESIDE_THE_TEXT_MODEL, name):
        return None
    if is_tied or re.search(_HEAD, name):
        return "output", None
    if re.search(_EMBEDDING, name):
        return "embedding", None
    role, layer, _ = describe_in_body(name, is_stack)
    return None if layer is None else (role, layer)
