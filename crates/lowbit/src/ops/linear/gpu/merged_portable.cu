// `GemmPortable` for several weights in one launch.

#include "epilogue.cuh"
#include "gemm_portable.cu"
#include "merged.cuh"
#include "scheduler.cuh"

template <int PARTS, class A, class B, class C, class X, class Y, int... TILING>
using MergedPortable = Merged<PARTS, 1, GemmPortable<A, X, WithBias<Y>, PartTiles, TILING...>,
                              GemmPortable<B, X, WithBias<Y>, PartTiles, TILING...>,
                              GemmPortable<C, X, WithBias<Y>, PartTiles, TILING...>>;

// The epilogue is the up projection's.
template <class Gate, class Up, class X, class Epilogue, int... TILING>
using PairedPortable = Paired<GemmPortable<Gate, X, WithBias<typename Epilogue::Output>, DenseTiles, TILING...>,
                              GemmPortable<Up, X, Epilogue, DenseTiles, TILING...>>;
