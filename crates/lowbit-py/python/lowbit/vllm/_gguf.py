"""A GGUF file as a model of `transformers`: a small folder with its settings and tokenizer, and its tensors."""

import hashlib
import json
import tempfile
from functools import partial
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import lowbit
from lowbit._native import Checkpoint, block_len
from lowbit.torch._matrices import find_matrices
from lowbit.torch._transformers.gguf.config import config_of
from lowbit.torch._transformers.gguf.load import resolve_gguf
from lowbit.torch._transformers.gguf.tensors import Reader, stored_tensors
from lowbit.vllm import NAME
from lowbit.vllm._folder import Tensors
from lowbit.vllm._matrix import StoredMatrix

# `transformers` replaces parts of a tokenizer that lies beside the config of some models, such as Qwen 2. So the
# tokenizer has a folder of its own, with the config of a model for which it does not.
TOKENIZER = "tokenizer"


def write_folder(source: str, parent: Path) -> Path:
    """All of a model's folder but the weights. It is named by its contents, and appears whole or not at all."""
    files = _folder_files(resolve_gguf(source))
    folder = parent / hashlib.sha256(json.dumps(files, sort_keys=True).encode()).hexdigest()[:16]
    if folder.is_dir():
        return folder
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent) as scratch:
        partial_folder = Path(scratch) / folder.name
        (partial_folder / TOKENIZER).mkdir(parents=True)
        for name, text in files.items():
            (partial_folder / name).write_text(text, encoding="utf-8")
        try:
            partial_folder.rename(folder)
        except OSError:
            # Another process may have been first.
            if not folder.is_dir():
                raise
    return folder


def _folder_files(path: Path) -> dict[str, str]:
    checkpoint, file = Checkpoint(path), lowbit.open_gguf(path)
    config = config_of(file)
    if getattr(config, "attention_bias", False) and config.model_type not in ("llama", "granite"):
        raise NotImplementedError(f"{path}: vLLM's {config.model_type} would leave out biases of the file's attention")
    if config.model_type in ("lfm2", "lfm2_moe") and not config.tie_word_embeddings:
        raise NotImplementedError(f"{path}: vLLM's {config.model_type} would take the embedding for the output matrix")
    scheme: dict[str, object] = {"quant_method": NAME}
    if (divisors := Reader(file, config).rope_divisors()) is not None:
        scheme["rope_divisors"] = divisors
    settings = json.loads(config.to_json_string()) | {
        "architectures": [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]],
        "dtype": "bfloat16",
        "quantization_config": scheme,
    }
    texts = checkpoint.text_files()
    return {
        "config.json": json.dumps(settings, indent=2),
        "generation_config.json": texts["generation_config.json"],
        f"{TOKENIZER}/config.json": transformers.LlamaConfig().to_json_string(),
        f"{TOKENIZER}/tokenizer.json": texts["tokenizer.json"],
        f"{TOKENIZER}/tokenizer_config.json": texts["tokenizer_config.json"],
    }


def read_gguf(source: str, dtype: torch.dtype) -> Tensors:
    """A matrix that is not quantized comes as floats of `dtype`, and any other tensor as f32."""
    file = lowbit.open_gguf(resolve_gguf(source))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config_of(file))
    reader = Reader(file, model.config)
    matrices = {matrix.name: matrix for matrix in find_matrices(model)}
    for name, tensor in stored_tensors(model):
        if name not in matrices:
            yield name, torch.from_numpy(reader.values(name, tensor.shape))
            continue
        shape = matrices[name].shape
        matrix = StoredMatrix(name, shape, reader.format(name, shape), partial(reader.blocks, name, shape))
        if block_len(matrix.format) > 1:
            yield name, matrix
        else:
            values = matrix.values().to(dtype)
            yield name, values.mT if matrices[name].transposed else values
    reader.require_all_used()
