// What the main loops share: the way out for their sums, and the way to their weights.

#pragma once

#include "arithmetic.cuh"

// The bias is read once, so its type can be an argument.
enum class BiasType : u32 { F32, F16, BF16 };

DEV f32 bias_of(const LinearArgs& args, u32 row) {
  if (!args.bias || row >= args.n) return 0;
  if (BiasType(args.bias_type) == BiasType::F32) return ((const f32*)args.bias)[row * args.bias_stride];
  const u16 bits = ((const u16*)args.bias)[row * args.bias_stride];
  return BiasType(args.bias_type) == BiasType::F16 ? to_f32(f16{bits}) : to_f32(bf16{bits});
}

// A job of 8 tokens fills half of an instruction of 16 columns. The other half's tokens are another block's to store.
template <int TOKENS>
DEV bool is_in_job(int sum) {
  return Matrix::COLUMNS <= max(TOKENS, 8) || Matrix::sum_column(sum) < TOKENS;
}

// Stores a lane's sums for one tile of rows, as Y. It counts the job's TOKENS from `base` on. With TIMES_GATE it
// multiplies each by the SiLU of what it replaces.
template <class Y, int TOKENS, bool TIMES_GATE = false>
struct Writer {
  Y* outputs[Matrix::A_PARTS];  // of the first token; null for a row past the end
  f32 bias[Matrix::A_PARTS];
  u32 base;

  DEV Writer(const LinearArgs& args, u32 tile, u32 token) : base(token) {
    UNROLL for (int p = 0; p < Matrix::A_PARTS; p++) {
      const u32 row = 16 * tile + Matrix::a_place(p).line;
      outputs[p] = row < args.n ? (Y*)args.y + row * args.y_strides[1] : nullptr;
      bias[p] = bias_of(args, row);
    }
  }
  // The sums of one matrix instruction, for the tokens from `first` on.
  template <class Values>
  DEV void store(const LinearArgs& args, const Values& sums, u32 first) const {
    UNROLL for (int i = 0; i < Matrix::SUMS; i++) {
      const u32 token = base + first + Matrix::sum_column(i), p = Matrix::sum_part(i);
      const f32 sum = fma(sums[i], args.inverse_gain, bias[p]);
      const Y value = from_f32<Y>(sum);
      if (is_in_job<TOKENS>(i) && token < args.m && outputs[p]) {
        Y& output = outputs[p][token * args.y_strides[0]];
        output = TIMES_GATE ? from_f32<Y>(times_sigmoid(to_f32(output), to_f32(output)) * sum) : value;
      }
    }
  }
};

// Accumulator over PARTS ranges of K, for UNITS matrix instructions. They are added in order, so every run gives the
// same bits.
template <int PARTS, int UNITS>
struct Partials {
  using Part = Vec<f32, Matrix::SUMS>;
  Part parts[PARTS][UNITS][WAVE];

  DEV Part& at(int part, int unit) { return parts[part][unit][lane_index()]; }
  DEV void put(int part, int unit, const Accumulator& sums) {
    Part values;
    UNROLL for (int i = 0; i < Matrix::SUMS; i++) values[i] = sums[i];
    at(part, unit) = values;
  }
  DEV Part total(int unit) {
    Part sums = at(0, unit);
    UNROLL for (int part = 1; part < PARTS; part++) {
      const Part more = at(part, unit);
      UNROLL for (int i = 0; i < Matrix::SUMS; i++) sums[i] += more[i];
    }
    return sums;
  }
};

template <class F>
DEV const u8* tile_address(const LinearArgs& args, u32 step, u32 tile) {
  return (const u8*)args.weight + ((u64)step * args.all_row_tiles + tile) * F::BYTES;
}
