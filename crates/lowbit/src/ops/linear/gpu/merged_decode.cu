template <int PARTS, class A, class B, class C, class X, class Y, int... TILING>
using MergedDecode =
    Merged<PARTS, HopperDecode<A, X, Y, Part, TILING...>::CLUSTER, HopperDecode<A, X, Y, Part, TILING...>,
           HopperDecode<B, X, Y, Part, TILING...>, HopperDecode<C, X, Y, Part, TILING...>>;
