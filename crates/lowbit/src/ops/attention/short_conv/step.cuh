// The short convolution of one token of each sequence, on aligned rows. The types are as in short_conv.cu.
//
// Most of what it moves is weights and states in f32. So that a wave reads those in whole lines, neighbouring threads
// take neighbouring channels, and a thread's own channels lie THREADS apart.

#pragma once

#include "../../../kernel/strided.cuh"
#include "../slots/sequence.cuh"

template <class T, class W, int WIDTH, bool HAS_GATES, int THREADS>
struct ShortConvStep {
  static constexpr int KEPT = WIDTH - 1;

  struct Channel {
    T x, input_gate, output_gate, result;
    f32 weights[WIDTH], bias, inputs[WIDTH];
  };

  static DEV T* row(const Strided& of, u32 token) { return (T*)Row(of, token).start; }
  static DEV f32* state(const ShortConvArgs& args, u32 slot, int kept) {
    return (f32*)Row(args.state, slot, kept).start;
  }

  // The step takes as long as its loads, and these have left the cache since the last one.
  static DEV void prefetch_operands(const ShortConvArgs& args, u32 token, u32 channel) {
    if constexpr (!SAME<W, Any>) prefetch((const W*)args.weight.data + (u64)channel * WIDTH);
    const u32 slot = guess_slot(args.batch, token);
    UNROLL for (int i = 0; i < KEPT; i++) {
      if (slot < args.batch.slots.limit && channel % 32 == 0) prefetch(state(args, slot, i) + channel);
    }
  }

  static DEV void load(Channel& own, const ShortConvArgs& args, u32 token, u64 channel) {
    own.x = row(args.x, token)[channel];
    if (HAS_GATES && args.input_gate.data) own.input_gate = row(args.input_gate, token)[channel];
    if (HAS_GATES && args.output_gate.data) own.output_gate = row(args.output_gate, token)[channel];
    if constexpr (SAME<W, Any>) {
      UNROLL for (int i = 0; i < WIDTH; i++) own.weights[i] = Row(args.weight, channel).get(i);
      if (args.bias.data) own.bias = Row(args.bias).get(channel);
    } else {
      constexpr int TOGETHER = WIDTH % 4 == 0 ? 4 : 1;
      UNROLL for (int i = 0; i < WIDTH; i += TOGETHER) {
        const auto taps = *(const Vec<W, TOGETHER>*)((const W*)args.weight.data + channel * WIDTH + i);
        UNROLL for (int e = 0; e < TOGETHER; e++) own.weights[i + e] = to_f32(taps[e]);
      }
      if (args.bias.data) own.bias = to_f32(((const W*)args.bias.data)[channel]);
    }
  }

  static DEV f32 convolve(Channel& own, const ShortConvArgs& args) {
    const auto gated = [](f32 value, const Strided& gate, T factor) {
      return HAS_GATES && gate.data ? value * to_f32(factor) : value;
    };
    own.inputs[KEPT] = gated(to_f32(own.x), args.input_gate, own.input_gate);
    f32 sum = own.bias;
    UNROLL for (int i = 0; i < WIDTH; i++) sum = fma(own.weights[i], own.inputs[i], sum);
    return gated(args.silu ? times_sigmoid(sum, sum) : sum, args.output_gate, own.output_gate);
  }

  static DEV void run(const ShortConvArgs& args) {
    const u32 blocks_per_token = ceil_div<u32>(args.channels, THREADS * CHUNK),
              token = block_index() / blocks_per_token;
    const u32 first = block_index() % blocks_per_token * THREADS * CHUNK;
    if (first + thread_index() * CHUNK < args.channels) prefetch_operands(args, token, first + thread_index() * CHUNK);
    start_next_kernel();
    await_previous_kernel();

    Channel channels[CHUNK] = {};
    const auto for_channels = [&](auto visit) {
      const u32 own = first + thread_index();
      UNROLL for (int e = 0; e < CHUNK; e++) {
        if (own + e * THREADS < args.channels) visit(channels[e], (u64)own + e * THREADS);
      }
    };
    // Behind branches, the loads would wait for each other.
    UNROLL for (int e = 0; e < CHUNK; e++) {
      load(channels[e], args, token, min(first + thread_index() + e * THREADS, args.channels - 1));
    }
    const Sequence sequence(args.batch, token);
    if (!sequence.len) return;
    T* out = row(args.out, token);
    if (sequence.is_padding()) return for_channels([&](Channel&, u64 channel) { out[channel] = from_f32<T>(0); });

    f32* kept[WIDTH];
    UNROLL for (int i = 0; i < KEPT; i++) kept[i] = state(args, sequence.slot, i);
    for_channels(
        [&](Channel& own, u64 channel) { UNROLL for (int i = 0; i < KEPT; i++) own.inputs[i] = kept[i][channel]; });
    UNROLL for (Channel& own : channels) own.result = from_f32<T>(convolve(own, args));
    for_channels([&](Channel& own, u64 channel) {
      out[channel] = own.result;
      UNROLL for (int i = 0; i < KEPT; i++) kept[i][channel] = own.inputs[i + 1];
    });
  }
};
