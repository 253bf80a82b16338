#include "gemv_tma.cu"
#include "merged.cuh"
#include "scheduler.cuh"

template <int PARTS, class A, class B, class C, class X, class Y, int... TILING>
using MergedGemv = Merged<PARTS, GemvTma<A, X, Y, Part, TILING...>::CLUSTER, GemvTma<A, X, Y, Part, TILING...>,
                          GemvTma<B, X, Y, Part, TILING...>, GemvTma<C, X, Y, Part, TILING...>>;

template <class Gate, class Up, class X, class Y, int... TILING>
using PairedGemv = Paired<GemvTma<Gate, X, Y, Unrouted, TILING...>, GemvTma<Up, X, Y, TimesGate, TILING...>>;
