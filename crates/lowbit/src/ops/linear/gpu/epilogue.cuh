// The epilogues: what becomes of an accumulator on its way to y. Every main loop takes one as a template argument, and
// store.cuh applies it, in this order:
//
//     value = accumulator + bias(row)     if HAS_BIAS
//     value = gate(gate's value, value)   as GATING says
//     y = (Output) activate(value)
//
// A new one derives from another, and hides the members that differ. `Epilogue` in launch.rs names those in use.

#pragma once

// Where the gate of an output comes from.
enum class Gating {
  NONE,
  INTERLEAVED,  // each of the weight's tiles is 8 rows of gate over the same 8 of up, and gives 8 outputs
  IF_ASKED,     // likewise if `args.gated`, so that one kernel serves both kinds; only for experts
  IN_PLACE,     // an earlier matmul left it in y; not for experts
};

template <class Y>
struct Plain {
  using Output = Y;
  static constexpr bool HAS_BIAS = false;
  static constexpr Gating GATING = Gating::NONE;

  // `row` is one of the weight as it is packed, where experts lie one below the other. It may be past the end.
  static DEV f32 bias(const LinearArgs&, u32 row) { return 0; }
  static DEV f32 gate(const LinearArgs&, f32 gate, f32 up) { return times_sigmoid(gate, gate) * up; }
  static DEV f32 activate(f32 value) { return value; }
};

// The bias is read once, so its type can be an argument.
enum class BiasType : u32 { F32, F16, BF16 };

DEV f32 load_bias(const LinearArgs& args, u64 index) {
  if (BiasType(args.bias_type) == BiasType::F32) return ((const f32*)args.bias)[index];
  const u16 bits = ((const u16*)args.bias)[index];
  return BiasType(args.bias_type) == BiasType::F16 ? to_f32(f16{bits}) : to_f32(bf16{bits});
}

// Adds `args.bias`, unless that is null.
template <class Y>
struct WithBias : Plain<Y> {
  static constexpr bool HAS_BIAS = true;

  static DEV f32 bias(const LinearArgs& args, u32 row) {
    if (!args.bias || row >= args.n) return 0;
    return load_bias(args, row * args.bias_stride);
  }
};

template <class Y>
struct SwiGlu : Plain<Y> {
  static constexpr Gating GATING = Gating::INTERLEAVED;
};

template <class Y>
struct SwiGluInPlace : WithBias<Y> {
  static constexpr Gating GATING = Gating::IN_PLACE;
};

template <class Y>
struct OptionalSwiGlu : Plain<Y> {
  static constexpr Gating GATING = Gating::IF_ASKED;
};

// What becomes of a gate before it multiplies its up projection.
enum class Activation : u32 { TIMES_SIGMOID, SIGMOID, THRESHOLD };

// Every gate function is this one with other terms. So one kernel serves them all, with no branch among its outputs.
DEV f32 any_gate(const GateArgs& terms, f32 gate, f32 up) {
  gate = min(gate, terms.limit);
  up = max(min(up, terms.limit), -terms.limit) + terms.up_offset;
  const Activation activation = Activation(terms.activation);
  const f32 factor = activation == Activation::SIGMOID ? 1.f : gate;
  const f32 smooth = times_sigmoid(factor, gate * fma(terms.cubic * gate, gate, terms.alpha));
  const f32 cut = gate <= terms.threshold ? 0.f : gate;
  return (activation == Activation::THRESHOLD ? cut : smooth) * up;
}

// An epilogue with `args.gate` in place of SwiGLU.
template <class Epilogue>
struct WithAnyGate : Epilogue {
  static DEV f32 gate(const LinearArgs& args, f32 gate, f32 up) { return any_gate(args.gate, gate, up); }
};

template <class Y>
using AnyGlu = WithAnyGate<SwiGlu<Y>>;

template <class Y>
using AnyGluInPlace = WithAnyGate<SwiGluInPlace<Y>>;

// For experts with a bias, another gate, or both.
template <class Y>
struct AnyExperts : WithAnyGate<OptionalSwiGlu<Y>> {
  static constexpr bool HAS_BIAS = true;

  static DEV f32 bias(const LinearArgs& args, u32 row) {
    const u32 expert = row / 16 / args.row_tiles, own = row - 16 * expert * args.row_tiles;
    const u32 is_up = args.gated ? own / 8 % 2 : 0, output = args.gated ? own / 16 * 8 + own % 8 : own;
    if (!args.bias || expert >= args.experts || output >= args.n) return 0;
    const u64 first = expert * args.expert_bias_strides[0] + is_up * args.expert_bias_strides[1];
    return load_bias(args, first + output * args.bias_stride);
  }
};

template <class Epilogue>
DEV u32 is_interleaved(const LinearArgs& args) {
  return Epilogue::GATING == Gating::IF_ASKED ? args.gated : Epilogue::GATING == Gating::INTERLEAVED;
}

// An accumulator, without the gain that its weights were decoded with, and with its bias.
template <class Epilogue>
DEV f32 value_of(const LinearArgs& args, f32 acc, f32 bias) {
  if constexpr (Epilogue::HAS_BIAS) {
    return fma(acc, args.inverse_gain, bias);
  } else {
    return acc * args.inverse_gain;
  }
}
