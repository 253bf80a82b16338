#include "gemm_portable.cu"
#include "merged.cuh"
#include "scheduler.cuh"

template <int PARTS, class A, class B, class C, class X, class Y, int... TILING>
using MergedPortable = Merged<PARTS, 1, GemmPortable<A, X, Y, Part, TILING...>, GemmPortable<B, X, Y, Part, TILING...>,
                              GemmPortable<C, X, Y, Part, TILING...>>;

template <class Gate, class Up, class X, class Y, int... TILING>
using PairedPortable =
    Paired<GemmPortable<Gate, X, Y, Unrouted, TILING...>, GemmPortable<Up, X, Y, TimesGate, TILING...>>;
