// `GemvTma` for several weights in one launch.

#include "epilogue.cuh"
#include "gemv_tma.cu"
#include "merged.cuh"
#include "scheduler.cuh"

template <int PARTS, class A, class B, class C, class X, class Y, int... TILING>
using MergedGemv =
    Merged<PARTS, GemvTma<A, X, WithBias<Y>, PartTiles, TILING...>::CLUSTER,
           GemvTma<A, X, WithBias<Y>, PartTiles, TILING...>, GemvTma<B, X, WithBias<Y>, PartTiles, TILING...>,
           GemvTma<C, X, WithBias<Y>, PartTiles, TILING...>>;

template <class Gate, class Up, class X, class Y, int... TILING>
using PairedGemv = Paired<GemvTma<Gate, X, WithBias<Y>, DenseTiles, TILING...>,
                          GemvTma<Up, X, SwiGluInPlace<Y>, DenseTiles, TILING...>>;
