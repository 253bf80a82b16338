"""lowbit as a plugin of vLLM, which finds `register` through the entry point `vllm.general_plugins`.

vLLM's models decide which part of each weight a rank holds, and lowbit only watches them do it:

1. `_folder` or `_gguf` gives a checkpoint's tensors under the names of `transformers`. A quantized one is a `Matrix`.
2. `_copies` hands the model a stand-in for each, and notes the pieces that it copies into each layer.
3. `_packing` reads just those pieces and packs them, for the ops of `_ops`.
4. `_producers` fuses norms and gates into the matmuls of ParoQuant.

Only `_config`, `_engine`, `_loader` and `_methods` import vLLM.
"""

# The name of the quantization method and of the load format.
NAME = "lowbit"


def register() -> None:
    """Makes `--quantization lowbit` known. vLLM calls it in each of its processes, whatever the model."""
    from vllm.model_executor.layers.quantization import register_quantization_config

    from lowbit.vllm._config import LowbitQuantization
    from lowbit.vllm._engine import wrap_engine_args, wrap_offline_lookup

    register_quantization_config(NAME)(LowbitQuantization)
    wrap_engine_args()
    wrap_offline_lookup()
