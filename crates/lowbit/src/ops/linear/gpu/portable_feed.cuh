// The pipeline that brings `GemmPortable` its activations.
//
// A step along K is cut into SLICES. A stage holds one slice of TOKENS tokens for each of K_SPLIT neighbouring steps.
// Without asynchronous copies a slice passes through registers, which hold it from `start` to `finish`.

#pragma once

#include "scheduler.cuh"

template <int THREADS, int TOKENS, int K_SPLIT, int SLICES, int SLICE_BYTES, int STAGES>
struct PortableFeed {
  static_assert(STAGES == 2 || (STAGES > 2 && HAS_ASYNC_COPIES));
  // The extra 16 bytes put neighbouring tokens in different banks.
  static constexpr int LINE = SLICE_BYTES + 16;
  struct Stage {
    alignas(16) u8 lines[K_SPLIT][TOKENS][LINE];
  };

  // A thread keeps to a piece of 16 bytes, and goes down the tokens.
  static constexpr int PIECES = SLICE_BYTES / 16, ACROSS = min(K_SPLIT * PIECES, THREADS), DOWN = THREADS / ACROSS;
  static constexpr int PASSES_ACROSS = ceil_div(K_SPLIT * PIECES, ACROSS), PASSES_DOWN = ceil_div(TOKENS, DOWN);
  struct Piece {
    u32 k_set, token, byte;
    bool is_in_stage;
  };

  const LinearArgs& args;
  Run tokens;
  Stage* stages;
  u32 filling = 0, reading = 0;
  CopiedBytes held[PASSES_ACROSS][PASSES_DOWN];

  // The whole block calls each of these three, and the last two for every slice in turn.
  DEV PortableFeed(const LinearArgs& args, Run tokens, Stage* stages) : args(args), tokens(tokens), stages(stages) {
    UNROLL for (int slice = 0; slice < STAGES - 1; slice++) start(slice), finish();
  }
  DEV void begin_slice(u32 round, int slice) {
    await_copies<STAGES - 2>();
    sync_shared();
    start(round * SLICES + slice + STAGES - 1);
  }
  DEV void end_slice() {
    finish();
    reading = after(reading);
  }
  // Between those two, the slice of the first token for one set of waves.
  DEV const u8* lines(u32 k_set) const { return stages[reading].lines[k_set][0]; }

  static DEV u32 after(u32 stage) { return stage + 1 == STAGES ? 0 : stage + 1; }

  static DEV Piece piece(int across, int down) {
    const u32 column = thread_index() % ACROSS + across * ACROSS, top = thread_index() / ACROSS;
    const u32 token = top + down * DOWN;
    const bool is_in_line = (across + 1) * ACROSS <= K_SPLIT * PIECES || column < K_SPLIT * PIECES;
    const bool has_turn = THREADS % ACROSS == 0 || top < DOWN, is_token = (down + 1) * DOWN <= TOKENS || token < TOKENS;
    return {column / PIECES, token, column % PIECES * 16, is_in_line && has_turn && is_token};
  }
  DEV u8* place(Piece piece) const { return &stages[filling].lines[piece.k_set][piece.token][piece.byte]; }

  // Past the last token, and past the end of K, a slice is zeros.
  DEV void start(u32 slice) {
    const u64 first = (u64)(slice / SLICES * K_SPLIT * SLICES + slice % SLICES) * SLICE_BYTES;
    UNROLL for (int across = 0; across < PASSES_ACROSS; across++) {
      const Piece top = piece(across, 0);
      const u64 offset = first + (top.k_set * SLICES * SLICE_BYTES + top.byte);
      const u8* source = (const u8*)args.x + (tokens.first + top.token) * args.x_stride + offset;
      const u32 valid_tokens = offset < args.x_row_bytes ? tokens.length : 0;
      UNROLL for (int down = 0; down < PASSES_DOWN; down++, source += DOWN * args.x_stride) {
        const Piece own = piece(across, down);
        if constexpr (HAS_ASYNC_COPIES) {
          if (own.is_in_stage) copy_async(place(own), source, own.token < valid_tokens);
        } else {
          held[across][down] = load_or_zeros(source, own.is_in_stage && own.token < valid_tokens);
        }
      }
    }
    commit_copies();
  }

  DEV void finish() {
    UNROLL for (int across = 0; across < PASSES_ACROSS; across++) {
      UNROLL for (int down = 0; down < PASSES_DOWN; down++) {
        const Piece own = piece(across, down);
        if (!HAS_ASYNC_COPIES && own.is_in_stage) *(CopiedBytes*)place(own) = held[across][down];
      }
    }
    filling = after(filling);
  }
};
