// Writing a lane's accumulators for one of the weight's tiles to y, through an epilogue.
//
// `store` takes the accumulators of one matrix instruction, for the work tile's tokens from `first` on. The whole wave
// calls it.

#pragma once

#include "arithmetic.cuh"
#include "epilogue.cuh"

// A work tile of 8 tokens fills half of an instruction of 16 columns. The other half is another block's to store.
template <int TOKENS>
DEV bool is_in_work_tile(int acc) {
  return Matrix::COLUMNS <= max(TOKENS, 8) || Matrix::acc_column(acc) < TOKENS;
}

// Leaves the outputs of an interleaved tile in its first 8 rows.
template <class Epilogue>
DEV void apply_gates(const LinearArgs& args, Accumulator& values) {
  Accumulator ups;
  UNROLL for (int i = 0; i < Matrix::ACCS; i++) ups[i] = Matrix::acc_below(values, i);
  UNROLL for (int i = 0; i < Matrix::ACCS; i++) values[i] = Epilogue::gate(args, values[i], ups[i]);
}

// Each row of the weight gives an output.
template <class Epilogue, int TOKENS>
struct RowWriter {
  using Y = typename Epilogue::Output;
  Y* outputs[Matrix::A_PARTS];  // of the first token; null for a row past the end
  f32 bias[Matrix::A_PARTS];
  u32 base;

  DEV RowWriter(const LinearArgs& args, u32 tile, u32 token) : base(token) {
    UNROLL for (int p = 0; p < Matrix::A_PARTS; p++) {
      const u32 row = 16 * tile + Matrix::a_place(p).line;
      outputs[p] = row < args.n ? (Y*)args.y + row * args.y_strides[1] : nullptr;
      bias[p] = Epilogue::bias(args, row);
    }
  }
  template <class Values>
  DEV void store(const LinearArgs& args, const Values& acc, u32 first) const {
    UNROLL for (int i = 0; i < Matrix::ACCS; i++) {
      const u32 token = base + first + Matrix::acc_column(i), p = Matrix::acc_part(i);
      const f32 value = value_of<Epilogue>(args, acc[i], bias[p]);
      const Y ungated = from_f32<Y>(Epilogue::activate(value));
      if (is_in_work_tile<TOKENS>(i) && token < args.m && outputs[p]) {
        Y& output = outputs[p][token * args.y_strides[0]];
        constexpr bool IS_GATED = Epilogue::GATING == Gating::IN_PLACE;
        output = IS_GATED ? from_f32<Y>(Epilogue::activate(Epilogue::gate(args, to_f32(output), value))) : ungated;
      }
    }
  }
};

// Each two rows, of a gate and an up projection, give an output.
template <class Epilogue, int TOKENS>
struct InterleavedWriter {
  using Y = typename Epilogue::Output;
  u32 tile, base;
  f32 bias[Matrix::A_PARTS];

  DEV InterleavedWriter(const LinearArgs& args, u32 tile, u32 token) : tile(tile), base(token) {
    UNROLL for (int p = 0; p < Matrix::A_PARTS; p++) bias[p] =
        Epilogue::bias(args, 16 * tile + Matrix::a_place(p).line);
  }
  template <class Values>
  DEV void store(const LinearArgs& args, const Values& acc, u32 first) const {
    Accumulator values;
    UNROLL for (int i = 0; i < Matrix::ACCS; i++) values[i] =
        value_of<Epilogue>(args, acc[i], bias[Matrix::acc_part(i)]);
    apply_gates<Epilogue>(args, values);
    UNROLL for (int i = 0; i < Matrix::ACCS; i++) {
      const u32 line = Matrix::a_place(Matrix::acc_part(i)).line, token = base + first + Matrix::acc_column(i);
      Y* place = (Y*)args.y + token * args.y_strides[0] + (8 * tile + line) * args.y_strides[1];
      if (is_in_work_tile<TOKENS>(i) && token < args.m && line < 8 && tile < args.row_tiles) {
        *place = from_f32<Y>(Epilogue::activate(values[i]));
      }
    }
  }
};

// For experts: either of those, with each token's outputs going to the row of its route.
template <class Epilogue, int TOKENS>
struct ScatterWriter {
  static_assert(Epilogue::GATING != Gating::IN_PLACE);
  using Y = typename Epilogue::Output;
  u32 tokens;
  Y* places[Matrix::A_PARTS];              // in the first route's row; null for a row past the end
  u32 routes[(TOKENS + WAVE - 1) / WAVE];  // a wave shares them, so that no store waits for a load
  f32 bias[Matrix::A_PARTS];

  template <class Work>
  DEV ScatterWriter(const LinearArgs& args, const Work& work, int t) : tokens(work.tokens) {
    UNROLL for (int i = 0; i < TOKENS; i += WAVE) {
      const u32 place = work.token + min<u32>(i + lane_index(), tokens - 1);
      // Ids that change while they are sorted can leave an entry unwritten.
      routes[i / WAVE] = TOKENS == 1 ? work.route : min(((const u32*)args.routes)[place], args.m - 1);
    }
    const u32 height = is_interleaved<Epilogue>(args) ? 8 : 16;
    UNROLL for (int p = 0; p < Matrix::A_PARTS; p++) {
      const u32 line = Matrix::a_place(p).line, row = height * (work.own_tile + t) + line;
      places[p] = line < height && row < args.n ? (Y*)args.y + row * args.y_strides[1] : nullptr;
      bias[p] = Epilogue::bias(args, 16 * (work.tile + t) + line);
    }
  }
  template <class Values>
  DEV void store(const LinearArgs& args, const Values& acc, u32 first) const {
    if (first >= tokens) return;
    Accumulator values;
    UNROLL for (int i = 0; i < Matrix::ACCS; i++) values[i] =
        value_of<Epilogue>(args, acc[i], bias[Matrix::acc_part(i)]);
    if (is_interleaved<Epilogue>(args)) apply_gates<Epilogue>(args, values);
    // `first` may not be a constant, and an index that is not would put the array in memory.
    u32 held = routes[0];
    UNROLL for (int i = WAVE; i < TOKENS; i += WAVE) held = first >= i ? routes[i / WAVE] : held;
    UNROLL for (int i = 0; i < Matrix::ACCS; i++) {
      const u32 token = first + Matrix::acc_column(i), p = Matrix::acc_part(i);
      const u32 route = TOKENS == 1 ? held : shuffle(held, token % WAVE);
      if (token < tokens && places[p])
        places[p][route * args.y_strides[0]] = from_f32<Y>(Epilogue::activate(values[i]));
    }
  }
};

// The writer for the t-th of a work tile's tiles.
template <class Epilogue, int TOKENS, class Work>
DEV auto writer_for(const LinearArgs& args, const Work& work, int t) {
  static_assert(Work::ROUTED || Epilogue::GATING != Gating::IF_ASKED);
  if constexpr (Work::ROUTED) {
    return ScatterWriter<Epilogue, TOKENS>(args, work, t);
  } else if constexpr (Epilogue::GATING == Gating::INTERLEAVED) {
    return InterleavedWriter<Epilogue, TOKENS>(args, work.tile + t, work.token);
  } else {
    return RowWriter<Epilogue, TOKENS>(args, work.tile + t, work.token);
  }
}
