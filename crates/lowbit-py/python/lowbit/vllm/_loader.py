"""The loader of every model that lowbit runs. Importing this registers it."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from vllm.logger import init_logger
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod, VocabParallelEmbedding
from vllm.model_executor.model_loader import DefaultModelLoader, register_model_loader

from lowbit.torch._devices import device_name
from lowbit.vllm import NAME
from lowbit.vllm._copies import Copies, Sink
from lowbit.vllm._folder import Tensors, is_transposed, read_folder
from lowbit.vllm._gguf import read_gguf
from lowbit.vllm._matrix import Matrix, forget_blocks
from lowbit.vllm._methods import LowbitExpertsMethod, LowbitLinearMethod, meta_parameter
from lowbit.vllm._packing import pack_experts, pack_linear
from lowbit.vllm._producers import fuse_producers
from lowbit.vllm._settings import Settings

# vLLM prints only the loggers under its own name.
logger = init_logger(f"vllm.{NAME}")

# `transformers` has renamed these since the checkpoints that vLLM knows, and `save_pretrained` keeps its own names.
_EXPERTS_NAMES = {".experts.gate_up_proj": ".experts.w13", ".experts.down_proj": ".experts.w2"}
_CHECKPOINT_NAMES = {"mixtral": _EXPERTS_NAMES | {".mlp.": ".block_sparse_moe."}, "lfm2_moe": _EXPERTS_NAMES}


@register_model_loader(NAME)
class LowbitLoader(DefaultModelLoader):
    """Its base finds, fetches and maps a folder's files."""

    def __init__(self, load_config: Any) -> None:
        self.settings = Settings.parse(load_config.model_loader_extra_config)
        super().__init__(replace(load_config, load_format="hf", model_loader_extra_config={}))

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> nn.Module:
        self.device = torch.device(vllm_config.device_config.device)
        self.scheme = getattr(vllm_config.quant_config, "scheme", {})
        model: nn.Module = super().load_model(vllm_config, model_config, prefix)
        # vLLM's key to its compiled graphs does not know which layers are packed or fused, but it covers this.
        layout = repr([(name, type(module).__name__) for name, module in model.named_modules()])
        vllm_config.additional_config.setdefault(NAME, []).append(hashlib.sha256(layout.encode()).hexdigest())
        return model

    def load_weights(self, model: Any, model_config: Any) -> None:
        # A draft model may be of another kind.
        if model_config.quantization != NAME:
            return super().load_weights(model, model_config)
        _move_embeddings_to_meta(model)
        # PyTorch would keep their memory, and ours comes from the driver.
        torch.cuda.empty_cache()
        copies = Copies()
        layers = dict(_sinks_by_layer(model, copies))
        tensors = list(_for_the_model(self._read(model, model_config), model_config, copies))
        with copies:
            loaded = model.load_weights(iter(tensors))
        self.track_weights_loading(model, loaded)
        self._pack(layers)
        forget_blocks()
        fuse_producers(model)
        return None

    def _read(self, model: nn.Module, model_config: Any) -> Tensors:
        if (source := self.settings.gguf.get(model_config.model)) is not None:
            self.settings.require_no_recipe()
            return read_gguf(source, model_config.dtype)
        folder, *_ = self._prepare_weights(model_config.model, None, model_config.revision, True, None)
        tensors = dict(self.get_all_weights(model_config, model))
        return read_folder(folder, tensors, self.scheme, model_config.hf_config, self.settings)

    def _pack(self, layers: dict[Any, list[Sink]]) -> None:
        """Gives each layer its `packed`, or its dense weight back. Tied layers share either."""
        device = device_name(self.device)
        activations = self.settings.activations or self.scheme.get("activations", "auto")
        made: dict[Sink, Any] = {}
        for layer, sinks in layers.items():
            sink = sinks[0]
            if isinstance(layer.quant_method, LowbitExpertsMethod):
                layer.packed = pack_experts(sink, sinks[1], layer.quant_method.gate, device, activations)
                del layer.w13_weight, layer.w2_weight
            elif sink.is_dense:
                if sink not in made:
                    made[sink] = nn.Parameter(sink.dense_values(self.device), requires_grad=False)
                layer.weight = made[sink]
                layer.quant_method = UnquantizedEmbeddingMethod() if sink.is_padded else UnquantizedLinearMethod()
            else:
                sink = next(filter(sink.repeats, made), sink)
                if sink not in made:
                    made[sink] = pack_linear(sink, device, activations)
                layer.packed = made[sink]
                # Models ask a layer's weight for its type and device.
                layer.weight = nn.Parameter(layer.weight.new_empty(0, device=self.device), requires_grad=False)
        packed = [layer.packed for layer in layers if hasattr(layer, "packed")]
        size = sum(module.packed_bytes for module in set(packed)) / 2**20
        logger.info("lowbit runs %d of %d layers, whose weights take %.1f MiB", len(packed), len(layers), size)


def _move_embeddings_to_meta(model: nn.Module) -> None:
    """Makes the embeddings and heads lowbit's, as the linear layers are already."""
    moved: dict[Tensor, nn.Parameter] = {}
    for layer in model.modules():
        if isinstance(layer, VocabParallelEmbedding) and isinstance(layer.quant_method, UnquantizedEmbeddingMethod):
            dense = layer.weight
            layer.weight = moved.setdefault(dense, meta_parameter(dense.shape, dense.dtype, vars(dense)))
            layer.quant_method, layer.use_fused_embedding = LowbitLinearMethod(), False


def _sinks_by_layer(model: nn.Module, copies: Copies) -> Iterator[tuple[Any, list[Sink]]]:
    layer: Any
    for name, layer in model.named_modules():
        method = getattr(layer, "quant_method", None)
        if isinstance(method, LowbitLinearMethod):
            yield layer, [copies.sink(name, layer.weight, is_padded=isinstance(layer, VocabParallelEmbedding))]
        elif isinstance(method, LowbitExpertsMethod):
            yield layer, [copies.sink(layer.layer_name, weight) for weight in (layer.w13_weight, layer.w2_weight)]


def _for_the_model(tensors: Tensors, model_config: Any, copies: Copies) -> Iterator[tuple[str, Tensor]]:
    """The names and layouts of a dense checkpoint."""
    config = model_config.hf_config
    for name, tensor in tensors:
        if isinstance(tensor, Matrix):
            stand_in = copies.stand_in(tensor, model_config.dtype)
            tensor = stand_in.mT if is_transposed(name, config) else stand_in
        for new, old in _CHECKPOINT_NAMES.get(config.model_type, {}).items():
            name = name.replace(new, old)
        yield name, tensor
