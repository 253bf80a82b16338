import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeAlias, TypeVar, final

import numpy as np
from numpy.typing import NDArray

class _Array(Protocol):
    def __dlpack__(self, *args: Any, **keywords: Any) -> Any: ...

_A = TypeVar("_A", bound=_Array)
_Bytes: TypeAlias = bytes | bytearray | memoryview | _Array
_Extent: TypeAlias = int | Sequence[int]

VERSION: str

@final
class Weight:
    @staticmethod
    def from_blocks(
        raw: _Bytes, format: str, shape: Sequence[int], device: object = ..., up: _Bytes | None = None
    ) -> Weight: ...
    def to_blocks(self) -> NDArray[np.uint8]: ...
    def dequantize(self) -> NDArray[np.float32]: ...
    def to(self, device: object) -> Weight: ...
    def part(self, rows: tuple[int, int] | None = None, columns: tuple[int, int] | None = None) -> Weight: ...
    @property
    def shape(self) -> tuple[int, int]: ...
    @property
    def gated(self) -> bool: ...
    @property
    def format(self) -> str: ...
    @property
    def device(self) -> str: ...
    @property
    def packed_bytes(self) -> int: ...

@final
class Model:
    def __new__(
        cls,
        model: str | os.PathLike[str],
        *,
        device: object = None,
        quant: str | None = None,
        dtype: str | None = None,
        kv_type: str | None = None,
        lora: str | os.PathLike[str] | None = None,
    ) -> Model: ...
    def generate(
        self,
        prompts: Sequence[str | Sequence[Mapping[str, Any]]],
        *,
        max_tokens: int = 512,
        temperature: float = 0.0,
        top_p: float = 0.95,
        top_k: int = 0,
        min_p: float = 0.0,
        repetition_penalty: float = 1.0,
        seed: int | None = None,
        stop: Sequence[str] = ...,
        chat_template_kwargs: dict[str, Any] | None = None,
    ) -> list[str]: ...

@final
class Experts:
    @staticmethod
    def from_blocks(
        raw: _Bytes, format: str, shape: Sequence[int], device: object = ..., *, up: _Bytes | None = None
    ) -> Experts: ...
    def to_blocks(self) -> NDArray[np.uint8]: ...
    def dequantize(self, expert: int, *, out: _Array | None = None) -> Any: ...
    @property
    def shape(self) -> tuple[int, int, int]: ...
    @property
    def gated(self) -> bool: ...
    @property
    def format(self) -> str: ...
    @property
    def device(self) -> str: ...
    @property
    def packed_bytes(self) -> int: ...

@final
class Rotation:
    def __new__(cls, channel_scales: _Array, pairs: _Array, theta: _Array, device: object = ...) -> Rotation: ...
    @staticmethod
    def fit(array: _Array, device: object = ..., *, importance: _Array | None = None) -> Rotation: ...
    def to_arrays(self) -> tuple[NDArray[np.float32], NDArray[np.int16], NDArray[np.float32]]: ...
    def apply(self, x: _Array) -> NDArray[np.float32]: ...
    @property
    def columns(self) -> int: ...
    @property
    def device(self) -> str: ...

@final
class Gate:
    @staticmethod
    def swiglu() -> Gate: ...
    @staticmethod
    def geglu() -> Gate: ...
    @staticmethod
    def clamped_swiglu(alpha: float = 1.702, limit: float = 7.0) -> Gate: ...
    @staticmethod
    def fat_relu(threshold: float = 0.0) -> Gate: ...
    @staticmethod
    def sigmoid() -> Gate: ...
    def __call__(self, gate: _Array, up: _A, *, device: object = None, out: _Array | None = None) -> _A: ...

@final
class Producer:
    @staticmethod
    def rms_norm(weight: _Array | None = None, eps: float = 1e-6, *, one_plus_weight: bool = False) -> Producer: ...
    @staticmethod
    def add_rms_norm(
        residual: _Array, sum: _Array, weight: _Array | None = None, eps: float = 1e-6, *, one_plus_weight: bool = False
    ) -> Producer: ...
    @staticmethod
    def silu_mul(gate: _Array) -> Producer: ...
    @staticmethod
    def sigmoid_gate(gate: _Array) -> Producer: ...
    @staticmethod
    def gated_head_norm(
        gate: _Array, weight: _Array | None = None, eps: float = 1e-6, *, one_plus_weight: bool = False
    ) -> Producer: ...
    def summed_over(self, link: Link) -> Producer: ...
    def __call__(self, x: _A, *, device: object = None, out: _Array | None = None) -> _A: ...

@final
class Link:
    def __new__(cls, device: object, tokens: int, columns: int, patience: float = 60.0) -> Link: ...
    @property
    def handle(self) -> bytes: ...
    def join(self, handle: bytes) -> None: ...

@final
class Recipe:
    def __new__(cls, name: str, pure: bool) -> Recipe: ...
    @property
    def needs_imatrix(self) -> bool: ...
    def formats(
        self,
        role: str,
        layer: int | None,
        shape: Sequence[int],
        *,
        layers: int,
        query_heads_per_kv_head: int,
        experts: int,
    ) -> tuple[str, str]: ...

@final
class Checkpoint:
    def __new__(cls, path: str | os.PathLike[str]) -> Checkpoint: ...
    def end_tokens(self) -> list[int]: ...
    def text_files(self) -> dict[str, str]: ...

@final
class ModuleReader:
    def __new__(cls, folder: str | os.PathLike[str]) -> ModuleReader: ...
    def blocks(self, module: str, format: str, shape: Sequence[int]) -> NDArray[np.uint8]: ...

@final
class GgufReader:
    def __new__(cls, path: str | os.PathLike[str]) -> GgufReader: ...
    def metadata_json(self) -> str: ...
    def names(self) -> list[str]: ...
    def describe(self, name: str) -> tuple[str, list[int]]: ...
    def blocks(self, name: str) -> bytearray: ...

@final
class FolderReader:
    def __new__(cls, path: str | os.PathLike[str]) -> FolderReader: ...
    def names(self) -> list[str]: ...
    def read(self, name: str, device: object) -> tuple[Weight, list[int] | None]: ...

def main(arguments: Sequence[str]) -> int: ...
def devices() -> list[str]: ...
def formats() -> list[str]: ...
def block_len(format: str) -> int: ...
def row_bytes(format: str, len: int) -> int: ...
def read_imatrix(path: str | os.PathLike[str]) -> dict[str, NDArray[np.float32]]: ...
def resolve_model(model: str | os.PathLike[str], report: Callable[[int, int], None]) -> Path: ...
def threads() -> int: ...
def check_errors() -> None: ...
def quantize(
    array: _Array,
    format: str,
    device: object = ...,
    *,
    importance: _Array | None = None,
    rotation: Rotation | None = None,
) -> Any: ...
def linear(
    x: _A,
    weight: Weight,
    bias: _Array | None = None,
    activations: str = ...,
    *,
    rotation: Rotation | None = None,
    gate: Gate | None = None,
    producer: Producer | None = None,
    dtype: object = None,
    out: _Array | None = None,
) -> _A: ...
def merged_linear(
    x: _A,
    weights: Sequence[Weight],
    biases: Sequence[_Array | None] | None = None,
    activations: str = ...,
    *,
    rotations: Sequence[Rotation | None] | None = None,
    gated: bool = False,
    gate: Gate | None = None,
    producer: Producer | None = None,
    dtype: object = None,
    out: _Array | None = None,
) -> _A: ...
def mxfp4_encode(x: _Array, rule: str = ..., device: object = None, *, shuffle: bool = False) -> tuple[Any, Any]: ...
def embedding(ids: _Array, weight: Weight, *, dtype: object = None, out: _Array | None = None) -> Any: ...
def route(
    logits: _Array,
    k: int,
    *,
    sigmoid: bool = False,
    selection_bias: _Array | None = None,
    renormalize: bool = False,
    eps: float = 0.0,
    scale: float = 1.0,
    expert_scales: _Array | None = None,
    device: object = None,
) -> tuple[Any, Any]: ...
def expert_linear(
    x: _A,
    experts: Experts,
    ids: _Array,
    *,
    bias: _Array | None = None,
    activations: str = ...,
    rotation: Rotation | None = None,
    gate: Gate | None = None,
    skip_absent: bool = False,
    out: _Array | None = None,
) -> _A: ...
def combine(outputs: _A, weights: _Array, *, device: object = None, out: _Array | None = None) -> _A: ...
def rms_norm(
    x: _A,
    weight: _Array | None = None,
    eps: float = 1e-6,
    *,
    residual: _Array | None = None,
    device: object = None,
    out: _Array | None = None,
) -> _A: ...
def layer_norm(
    x: _A,
    weight: _Array | None = None,
    bias: _Array | None = None,
    eps: float = 1e-5,
    *,
    residual: _Array | None = None,
    device: object = None,
    out: _Array | None = None,
) -> _A: ...
def softmax(
    x: _A, *, scale: float = 1.0, causal: bool = False, device: object = None, out: _Array | None = None
) -> _A: ...
def swiglu(gate: _A, up: _Array, *, device: object = None, out: _Array | None = None) -> _A: ...
def gelu(
    x: _A, up: _Array | None = None, *, approximate: str = "none", device: object = None, out: _Array | None = None
) -> _A: ...
def fat_relu(
    x: _A, up: _Array | None = None, *, threshold: float = 0.0, device: object = None, out: _Array | None = None
) -> _A: ...
def attention(
    q: _A,
    k: _Array,
    v: _Array,
    causal: bool = False,
    scale: float | None = None,
    mask: _Array | None = None,
    device: object = None,
    *,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: _Array | None = None,
    key_len: int | _Array | None = None,
    pages: _Array | None = None,
    query_starts: _Array | None = None,
    max_queries: int | None = None,
    log_sum_exp: _Array | None = None,
    out: _Array | None = None,
) -> _A: ...
def delta_rule(
    q: _A,
    k: _Array,
    v: _Array,
    g: _Array,
    beta: _Array,
    state: _Array,
    slots: _Array,
    *,
    starts: _Array | None = None,
    max_tokens: int | None = None,
    scale: float | None = None,
    l2_norm: bool = False,
    eps: float = 1e-6,
    a: _Array | None = None,
    dt_bias: _Array | None = None,
    tiled_heads: bool = False,
    device: object = None,
    out: _Array | None = None,
) -> _A: ...
def short_conv(
    x: _A,
    weight: _Array,
    state: _Array,
    slots: _Array,
    *,
    starts: _Array | None = None,
    max_tokens: int | None = None,
    bias: _Array | None = None,
    silu: bool = False,
    input_gate: _Array | None = None,
    output_gate: _Array | None = None,
    device: object = None,
    out: _Array | None = None,
) -> _A: ...
def gated_rms_norm(
    x: _A,
    gate: _Array,
    weight: _Array | None = None,
    eps: float = 1e-6,
    *,
    activation: str = "silu",
    device: object = None,
    out: _Array | None = None,
) -> _A: ...
def linear_attention(
    q: _A,
    k: _Array,
    v: _Array,
    *,
    causal: bool = False,
    state: _Array | None = None,
    device: object = None,
    out: _Array | None = None,
) -> _A: ...
def rope(
    x: _A,
    position: int | _Array = ...,
    base: float | None = None,
    *,
    interleaved: bool = False,
    rotary_dim: int | None = None,
    factors: _Array | None = None,
    magnitude: float | None = None,
    cos: _Array | None = None,
    sin: _Array | None = None,
    norm: _Array | None = None,
    eps: float = 1e-6,
    device: object = None,
    out: _Array | None = None,
) -> _A: ...
def cache_write(
    k: _Array,
    v: _Array,
    k_cache: _Array,
    v_cache: _Array,
    slots: int | _Array,
    *,
    q: _Array | None = None,
    q_norm: _Array | None = None,
    k_norm: _Array | None = None,
    v_norm: _Array | None = None,
    eps: float = 1e-6,
    position: int | _Array | None = None,
    base: float | None = None,
    interleaved: bool = False,
    rotary_dim: int | None = None,
    factors: _Array | None = None,
    magnitude: float | None = None,
    cos: _Array | None = None,
    sin: _Array | None = None,
    device: object = None,
    out: _Array | None = None,
) -> Any: ...
def copy(x: _Array, *, dtype: object = None) -> Any: ...
def unary(
    name: str, x: _Array, *, alpha: float | None = None, beta: float | None = None, dtype: object = None
) -> Any: ...
def binary(name: str, a: _Array, b: _Array, *, alpha: float | None = None, dtype: object = None) -> Any: ...
def where(condition: _Array, a: _Array, b: _Array, *, dtype: object = None) -> Any: ...
def concat(parts: Sequence[_Array], dim: int = 0, *, dtype: object = None) -> Any: ...
def reduce(name: str, x: _Array, dims: Sequence[int] | None = None, *, dtype: object = None) -> Any: ...
def sort(x: _A, dim: int = -1, *, descending: bool = False, k: int | None = None) -> tuple[_A, Any]: ...
def gather(x: _A, dim: int, ids: _Array) -> _A: ...
def index_select(x: _A, dim: int, ids: _Array) -> _A: ...
def scatter(x: _Array, dim: int, ids: _Array, *, out: _Array) -> None: ...
def scatter_add(x: _Array, dim: int, ids: _Array, *, out: _Array) -> None: ...
def index_add(x: _Array, dim: int, ids: _Array, *, out: _Array) -> None: ...
def matmul(a: _Array, b: _Array, bias: _Array | None = None, *, relu: bool = False, dtype: object = None) -> Any: ...
def conv(
    x: _Array,
    weight: _Array,
    bias: _Array | None = None,
    *,
    stride: _Extent = 1,
    padding: _Extent = 0,
    dilation: _Extent = 1,
    groups: int = 1,
    transposed: bool = False,
    output_padding: _Extent = 0,
    relu: bool = False,
    dtype: object = None,
) -> Any: ...
def pool(
    name: str, x: _Array, window: _Extent, *, stride: _Extent | None = None, padding: _Extent = 0, dtype: object = None
) -> Any: ...
def upsample(name: str, x: _Array, size: Sequence[int], *, dtype: object = None) -> Any: ...
