"""The general tensor ops, with PyTorch's meaning, on any type of number and any strides.

An op runs where its first array is. Nothing is promoted: a result has that array's type, unless `dtype` names another
or the function says otherwise.
"""

from lowbit._native import (
    binary,
    concat,
    conv,
    copy,
    gather,
    index_add,
    index_select,
    matmul,
    pool,
    reduce,
    scatter,
    scatter_add,
    sort,
    unary,
    upsample,
    where,
)

__all__ = [
    "binary",
    "concat",
    "conv",
    "copy",
    "gather",
    "index_add",
    "index_select",
    "matmul",
    "pool",
    "reduce",
    "scatter",
    "scatter_add",
    "sort",
    "unary",
    "upsample",
    "where",
]
