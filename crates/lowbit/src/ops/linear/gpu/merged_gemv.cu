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

// The epilogue is the up projection's.
template <class Gate, class Up, class X, class Epilogue, int... TILING>
using PairedGemv = Paired<GemvTma<Gate, X, WithBias<typename Epilogue::Output>, DenseTiles, TILING...>,
                          GemvTma<Up, X, Epilogue, DenseTiles, TILING...>>;
