// What both passes share: a block's segment of one head.
//
// The state has a row for each channel of the values, and one more as if for a channel that is all ones. That row is
// the sum of the keys' features, and its result is what the others are divided by.

#pragma once

#include "../../../../kernel/strided.cuh"

DEV f32 feature(f32 x) { return x > 0 ? x + 1 : exp2(LOG2_E * x); }

// One head's state in memory. If it is absent, it has no columns. What is not there reads as zero.
struct StateRows {
  u8* start;
  u64 row_bytes, step;
  u32 columns;

  DEV f32* at(u32 row, u32 column) const { return (f32*)(start + row * row_bytes) + column * step; }
  DEV f32 load(u32 row, u32 column, bool exists = true) const {
    return exists && column < columns ? *at(row, column) : 0;
  }
  DEV void store(u32 row, u32 column, f32 value, bool exists) const {
    if (exists && column < columns) *at(row, column) = value;
  }
};

struct Segment {
  const PassArgs& args;
  u32 sequence, head, number, begin, end;

  DEV Segment(const PassArgs& args) : args(args), number(block_index() % args.segments) {
    const u32 index = block_index() / args.segments;
    sequence = index / args.heads, head = index % args.heads;
    begin = number * args.segment_len, end = min(begin + args.segment_len, args.len);
  }

  DEV bool adds() const { return args.k.data; }
  DEV bool answers() const { return args.q.data; }

  DEV Row token(const Strided& operand, u32 index) const { return Row(operand, sequence, head, index); }
  // How many channels there are to read of a token, if it has `size` when it exists.
  DEV u32 channels(const Strided& operand, u32 index, u32 size) const { return operand.data && index < end ? size : 0; }

  DEV StateRows state(const States& states) const {
    const Strided& first = states.first;
    return {token(first, 0).start + number * states.segment_stride, first.strides[2], first.step,
            first.data ? args.d : 0};
  }

  // Divides and writes a chunk of a token's results, if both exist.
  DEV void write(u32 index, u32 column, const f32* results, f32 total) const {
    if (index >= end || column >= args.e) return;
    const f32 scale = total == 0 ? 0 : 1 / total;
    Chunk values = *(const Chunk*)&results[column];
    UNROLL for (int e = 0; e < CHUNK; e++) values[e] *= scale;
    token(args.out, index).store(column, args.e, values);
  }
};
