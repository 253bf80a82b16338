// The pipeline that brings `GemmPortable` its activations.
//
// A step along K is cut into SLICES. A stage holds one slice of TOKENS tokens for each of K_SPLIT neighbouring steps.
// Without asynchronous copies a slice passes through registers, which hold it from `start` to `finish`. Then one
// stage can do, at the price of a second barrier.

#pragma once

#include "scheduler.cuh"

template <int THREADS, int TOKENS, int K_SPLIT, int SLICES, int SLICE_BYTES, int STAGES, bool READS_RUNS,
          bool SHARES_PADDING>
struct PortableFeed {
  static_assert(HAS_ASYNC_COPIES ? STAGES >= 2 : STAGES <= 2);
  // The slices that are on their way while one is read.
  static constexpr int AHEAD = max(STAGES - 1, 1);
  // An odd number of the bytes that are read at once from a token puts its neighbours in different banks.
  // Only eight tokens are read at once, so with SHARES_PADDING there are eight lines, each with every eighth token.
  static constexpr int LINES = SHARES_PADDING ? 8 : TOKENS;
  static constexpr int LINE = TOKENS / LINES * SLICE_BYTES | (READS_RUNS ? 64 : 16);
  static DEV constexpr u32 start_of(u32 token) {
    return SHARES_PADDING ? token % 8 * LINE + token / 8 * SLICE_BYTES : token * LINE;
  }
  struct Storage {
    alignas(16) u8 lines[STAGES][K_SPLIT][LINES][LINE];
  };

  // A thread keeps to a place among the LANES of a token, and goes down the tokens. In each it has RUNS pieces of 16
  // bytes. A power of two for LANES leaves no thread over, and so needs no branch.
  static constexpr int PIECES = SLICE_BYTES / 16, STEP_PIECES = SLICES * PIECES;
  static constexpr int EVEN_LANES = PIECES & -PIECES;
  static constexpr bool FILLS_BLOCK = EVEN_LANES > 1 && K_SPLIT * TOKENS * EVEN_LANES >= THREADS;
  static constexpr int LANES = FILLS_BLOCK || SHARES_PADDING ? EVEN_LANES : PIECES;
  static constexpr int RUNS = PIECES / LANES;
  static constexpr int ACROSS = K_SPLIT * LANES, DOWN = THREADS / ACROSS, PASSES = ceil_div(TOKENS, DOWN);
  static_assert(DOWN > 0 && (!SHARES_PADDING || DOWN % 8 == 0));

  Storage& storage;
  // Of this thread's first token in the step that is on its way: its piece, the tokens from there down, and the pieces
  // from there on.
  const CopiedBytes* source;
  i32 tokens_left, pieces_left;
  u64 stride;
  u32 place;  // in a stage
  u32 filling = 0, reading = 0;
  CopiedBytes held[PASSES][RUNS];

  // The whole block calls each of these three, and the last two for every slice in turn.
  DEV PortableFeed(const LinearArgs& args, Run tokens, Run steps, u32, Storage& storage)
      : storage(storage), stride(args.x_stride) {
    const u32 k_set = thread_index() % ACROSS / LANES, piece = thread_index() % LANES;
    const u32 first = (steps.first + k_set) * STEP_PIECES + piece;
    source = (const CopiedBytes*)((const u8*)args.x + (tokens.first + top_token()) * stride) + first;
    tokens_left = tokens.length - top_token();
    pieces_left = min<u32>(args.x_row_bytes / 16, (steps.first + steps.length) * STEP_PIECES) - first;
    place = k_set * LINES * LINE + start_of(top_token()) + 16 * piece;
    keep((u32&)tokens_left), keep((u32&)pieces_left), keep(place);
    UNROLL for (int slice = 0; slice < AHEAD; slice++) start(slice % SLICES), finish();
  }
  DEV void begin_slice(int slice) {
    await_copies<AHEAD - 1>();
    sync_shared();
    start((slice + AHEAD) % SLICES);
  }
  DEV void end_slice() {
    if (STAGES == 1) sync_shared();
    finish();
    reading = after(reading);
  }
  // Between those two, the slice of the first token for one set of waves.
  DEV const u8* lines(u32 k_set) const { return storage.lines[reading][k_set][0]; }
  // A set that has no step in the last round still feeds the others.
  DEV void idle_round() { UNROLL for (int slice = 0; slice < SLICES; slice++) begin_slice(slice), end_slice(); }

  static DEV u32 after(u32 stage) { return stage + 1 == STAGES ? 0 : stage + 1; }
  static DEV u32 top_token() { return thread_index() / ACROSS; }
  static DEV bool is_in_stage(int pass) {
    const bool has_turn = THREADS % ACROSS == 0 || top_token() < DOWN;
    return has_turn && ((pass + 1) * DOWN <= TOKENS || top_token() < TOKENS - pass * DOWN);
  }
  DEV CopiedBytes* target(int pass) const {
    return (CopiedBytes*)(storage.lines[filling][0][0] + place + start_of(pass * DOWN));
  }

  // Past the last token, and past the last step, a slice is zeros.
  DEV void start(int slice) {
    // One comparison for each copy. With two, the compiler holds the tokens' in registers for the whole loop.
    i32 valid_tokens[RUNS];
    UNROLL for (int run = 0; run < RUNS; run++) {
      valid_tokens[run] = slice * PIECES + run * LANES < pieces_left ? tokens_left : 0;
    }
    const u8* from = (const u8*)(source + slice * PIECES);
    if (slice == SLICES - 1) {
      source += K_SPLIT * STEP_PIECES;
      pieces_left -= K_SPLIT * STEP_PIECES;
    }
    UNROLL for (int pass = 0; pass < PASSES; pass++, from += DOWN * stride) {
      UNROLL for (int run = 0; run < RUNS; run++) {
        const CopiedBytes* piece = (const CopiedBytes*)from + run * LANES;
        const bool is_valid = pass * DOWN < valid_tokens[run];
        if constexpr (HAS_ASYNC_COPIES) {
          if (is_in_stage(pass)) copy_async(target(pass) + run * LANES, piece, is_valid);
        } else {
          held[pass][run] = load_or_zeros(piece, is_in_stage(pass) && is_valid);
        }
      }
    }
    commit_copies();
  }

  DEV void finish() {
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
      UNROLL for (int run = 0; run < RUNS; run++) {
        if (!HAS_ASYNC_COPIES && is_in_stage(pass)) target(pass)[run * LANES] = held[pass][run];
      }
    }
    filling = after(filling);
  }
};
