"""Wrappers for what vLLM has no hook for: to choose the loader, and the files to read, by the model."""

import functools
import os
import re
from pathlib import Path
from typing import Any

from vllm import envs
from vllm.engine import arg_utils
from vllm.engine.arg_utils import EngineArgs

from lowbit.vllm import NAME
from lowbit.vllm._settings import Settings

# `OWNER/NAME:QUANT[@REVISION]`, which is no name of a repository.
_GGUF_ON_HUB = re.compile(r"[\w.-]+/[\w.-]+:[\w.-]+(@\S+)?")


def wrap_engine_args() -> None:
    """Wraps `create_engine_config`, which stays as it is for a model that is not lowbit's."""
    create = EngineArgs.create_engine_config

    @functools.wraps(create)
    def create_engine_config(args: Any, *others: Any, **keywords: Any) -> Any:
        if _is_gguf(args):
            _point_at_folder(args)
        config = create(args, *others, **keywords)
        if config.model_config.quantization == NAME:
            _require_supported(config)
            config.load_config.load_format = NAME
        return config

    EngineArgs.create_engine_config = create_engine_config


def wrap_offline_lookup() -> None:
    """With `HF_HUB_OFFLINE`, vLLM first looks every model up in the hub's cache, and would refuse a file's name."""
    look_up = arg_utils.get_model_path

    @functools.wraps(look_up)
    def get_model_path(model: Any, *others: Any, **keywords: Any) -> Any:
        return model if _GGUF_ON_HUB.fullmatch(str(model)) else look_up(model, *others, **keywords)

    arg_utils.get_model_path = get_model_path


def _is_gguf(args: Any) -> bool:
    """Whether the model is a GGUF file that no other plugin was asked to load."""
    model = str(args.model)
    if args.quantization not in (None, NAME) or args.load_format not in ("auto", NAME) or os.path.isdir(model):
        return False
    if os.path.isfile(model):
        with open(model, "rb") as file:
            return file.read(4) == b"GGUF"
    if _GGUF_ON_HUB.fullmatch(model):
        return True
    # Only a question to the hub can tell the rest apart, and nobody else's model is to wait for that.
    if args.quantization != NAME or not re.fullmatch(r"[\w.-]+/[\w.-]+", model):
        return False
    from vllm.transformers_utils.repo_utils import list_filtered_repo_files

    files = list_filtered_repo_files(model, ["*.gguf", "*.safetensors"], args.revision, token=args.hf_token)
    return {Path(file).suffix for file in files} == {".gguf"}


def _point_at_folder(args: Any) -> None:
    """vLLM reads a model's settings and tokenizer in many places, all of which understand a folder."""
    from lowbit.vllm._gguf import TOKENIZER, write_folder

    model = str(args.model)
    if os.path.isfile(model):
        source = os.path.abspath(model)
    else:
        source = model if args.revision is None else f"{model}@{args.revision}"
    folder = str(write_folder(source, Path(envs.VLLM_CACHE_ROOT) / NAME))
    args.model, args.revision = folder, None
    args.tokenizer = args.tokenizer or os.path.join(folder, TOKENIZER)
    args.served_model_name = args.served_model_name or model
    args.model_loader_extra_config = {**args.model_loader_extra_config, "gguf": {folder: source}}


def _require_supported(config: Any) -> None:
    Settings.parse(config.load_config.model_loader_extra_config)
    offload = config.offload_config
    refused = {
        f"--load-format {config.load_config.load_format}": config.load_config.load_format not in ("auto", NAME),
        "--enable-lora": config.lora_config is not None,
        "--enable-sleep-mode": config.model_config.enable_sleep_mode,
        "--cpu-offload-gb": offload.uva.cpu_offload_gb > 0,
        "--offload-group-size": offload.prefetch.offload_group_size > 0,
    }
    for option, is_set in refused.items():
        if is_set:
            raise ValueError(f"lowbit reads and holds its weights itself, and does not work with {option}")
