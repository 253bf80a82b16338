template <int PARTS, class A, class B, class C, class X, class Y, int... TILING>
using MergedDecode =
    Merged<PARTS, HopperDecode<A, X, Y, Part, TILING...>::CLUSTER, HopperDecode<A, X, Y, Part, TILING...>,
           HopperDecode<B, X, Y, Part, TILING...>, HopperDecode<C, X, Y, Part, TILING...>>;

template <class Gate, class Up, class X, class Y, int... TILING>
using PairedDecode =
    Paired<HopperDecode<Gate, X, Y, Unrouted, TILING...>, HopperDecode<Up, X, Y, TimesGate, TILING...>>;
