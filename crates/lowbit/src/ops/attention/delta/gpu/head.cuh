// What all the delta rule's kernels share: a token's gates, and a block's rows of one head's state.

#pragma once

#include "../../../../kernel/strided.cuh"
#include "../../slots/sequence.cuh"

// Keys and queries are padded with zeros to this many channels.
constexpr int DK = 128;

// ln(1 + eˣ). `log2` is too coarse near 1, where the slow decays are, so this sums the series of 2 artanh.
DEV f32 softplus(f32 x) {
  const f32 small = exp2(-LOG2_E * abs(x)), z = small * reciprocal(2 + small);
  f32 series = 2.f / 15;
  UNROLL for (int n = 13; n > 0; n -= 2) series = fma(series, z * z, 2.f / n);
  return fma(z, series, larger(x, 0));
}

// eˣ. An error in a slow decay adds up over all the tokens that it spans, so near 1 this is the series.
DEV f32 decay_of(f32 x) {
  const f32 series = 1 + x * (1 + x * (1.f / 2 + x * (1.f / 6 + x * (1.f / 24 + x * (1.f / 120)))));
  return abs(x) < 0.125f ? series : exp2(LOG2_E * x);
}

// One value of a row of any type. Its load is in flight until it is asked for.
struct FetchedValue {
  u32 bits = 0;

  DEV void fetch(const Row& row, u32 column) {
    if (row.start && row.type == Row::F32) bits = ((const u32*)row.start)[column * row.step];
    if (row.start && row.type != Row::F32) bits = ((const u16*)row.start)[column * row.step];
  }
  DEV f32 widen(const Row& row) const {
    return row.type == Row::F16 ? to_f32(f16{(u16)bits}) : bit_cast<f32>(row.type == Row::F32 ? bits : bits << 16);
  }
};

// Those of one token and one head.
struct Gates {
  FetchedValue g, b, a, dt_bias;

  DEV Gates(const DeltaArgs& args, u32 token, u32 head) {
    g.fetch(Row(args.g, token), head);
    b.fetch(Row(args.beta, token), head);
    a.fetch(args.a, head);
    dt_bias.fetch(args.dt_bias, head);
  }
  DEV f32 log_decay(const DeltaArgs& args) const {
    const f32 given = g.widen(args.g);
    return args.a.data ? a.widen(args.a) * softplus(given + dt_bias.widen(args.dt_bias)) : given;
  }
  DEV f32 beta(const DeltaArgs& args) const {
    const f32 given = b.widen(args.beta);
    return args.a.data ? times_sigmoid(1, given) : given;
  }
};

// What a query or a key is multiplied by, from the sum of its squares.
DEV f32 norm_factor(const DeltaArgs& args, f32 squares) {
  return args.normalizes ? reciprocal(sqrt(squares + args.epsilon)) : 1;
}

// A row of the state is a channel of the values, and depends on no other row. So a block takes ROWS of them.
template <int ROWS>
struct HeadRows {
  const DeltaArgs& args;
  u32 first_row, head, key_head;
  Sequence sequence;

  // It reads no memory, and of the sequence gives only the index.
  DEV HeadRows(const DeltaArgs& args) : args(args) {
    const u32 blocks_per_head = ceil_div<u32>(args.dv, ROWS);
    sequence.index = block_index() / blocks_per_head / args.heads;
    first_row = block_index() % blocks_per_head * ROWS;
    head = block_index() / blocks_per_head % args.heads;
    key_head = args.tiled_heads ? head % args.key_heads : head / (args.heads / args.key_heads);
  }

  DEV bool has(u32 row) const { return first_row + row < args.dv; }
  DEV Row state(u32 row) const { return Row(args.state, sequence.slot, head, first_row + row); }
  DEV Row out(u32 token) const { return Row(args.out, sequence.start + token, head); }

  // Reads the sequence, and gives whether the block has a state to update. If not, it has written all that it must.
  DEV bool begin(int threads) {
    sequence = Sequence(args.batch, sequence.index);
    if (!sequence.is_padding()) return sequence.len;
    const u32 row = thread_index() % ROWS;
    for (u32 token = thread_index() / ROWS; token < sequence.len && has(row); token += threads / ROWS) {
      out(token).set(first_row + row, 0);
    }
    return false;
  }
};
