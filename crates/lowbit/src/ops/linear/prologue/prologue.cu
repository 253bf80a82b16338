// A matmul's prologue: scales, rotates and rounds activations, and stores them as To. Each part of a merged matmul gets
// a copy of its own. X is the type of the activations, or the kind of producer that computes them from its Types; with
// To void, that is all that happens. ROUNDS is the most rounds that any part's rotation has.
//
// A team of 32 lanes takes one group of TOKENS tokens at a time, and has the group's table in its registers before the
// previous kernel ends. It keeps to that group, and takes a run of the tokens. A norm needs the whole row, so a block
// then keeps to its tokens and takes a slice of their groups. BY_TOKEN a scale needs it too: a block takes all the
// groups, once for their peak and once more to write them.

#pragma once

#include "producer/produce.cuh"
#include "rotate.cuh"
#include "store.cuh"

// Activations that lie in memory, in aligned rows unless there are Types. Fetching them is apart from widening, so that
// the next tokens can be on their way.
template <class X, class... Types>
struct Source {
  static constexpr bool MEASURES_ROWS = false;
  using Words = Vec<u32, sizeof(X)>;

  // Past the last token it repeats that one.
  static DEV Words fetch(const PrologueArgs& args, u32 token, u32 column, f32, bool) {
    const X* row = (const X*)args.x + min(token, args.m - 1) * args.strides[0];
    column = min(column, args.k - 4);
    if constexpr (sizeof...(Types) == 0) {
      return *(const Words*)(row + column);
    } else {
      Vec<X, 4> loaded;
      UNROLL for (int i = 0; i < 4; i++) loaded[i] = row[(column + i) * args.strides[1]];
      return bit_cast<Words>(loaded);
    }
  }
  static DEV void widen(f32 (&values)[4], const Words& words, bool is_inside) {
    UNROLL for (int i = 0; i < 4; i++) {
      const u32 word = is_inside ? words[i * sizeof(X) / 4] : 0;
      if constexpr (SAME<X, f32>) {
        values[i] = bit_cast<f32>(word);
      } else {
        values[i] = unpack2<X>(word)[i % 2];
      }
    }
  }
};
template <class Kind, class X, class Y, class W>
struct Source<Kind, X, Y, W> : Produced<Kind, X, Y, W> {};

template <class X, class To, int TOKENS, Scales SCALES, int ROUNDS, class... Types>
struct Prologue {
  using From = Source<X, Types...>;
  static constexpr bool BY_TOKEN = SCALES == Scales::TOKEN;
  static constexpr bool MEASURES_ROWS = From::MEASURES_ROWS, TAKES_ROWS = BY_TOKEN || MEASURES_ROWS;
  static constexpr int THREADS = TAKES_ROWS ? 256 : 128, TEAMS = THREADS / GROUP_LANES, MIN_BLOCKS = 1;
  static constexpr bool AWAITS_ITSELF = true;
  // So many passes over a row's groups wait in shared memory for its peak. Any more are computed again.
  static constexpr int HELD = BY_TOKEN ? 20 / TOKENS : 0;
  struct Shared {
    Quad held[HELD ? HELD * TOKENS * THREADS : 1];
    u32 peaks[TOKENS][TEAMS];
    f32 squares[TOKENS][THREADS / WAVE];
  };

  static DEV void run(const PrologueArgs& args, Shared& shared) {
    start_next_kernel();
    work(args, shared, block_index());
  }

  static DEV void work(const PrologueArgs& args, Shared& shared, u32 number) {
    const u32 part = number / args.part_blocks, block = number % args.part_blocks;
    const u32 team = thread_index() / GROUP_LANES, groups = args.groups;
    const void* tables = part == 0 ? args.tables[0] : part == 1 ? args.tables[1] : args.tables[2];
    const u32 rounds = part == 0 ? args.rounds[0] : part == 1 ? args.rounds[1] : args.rounds[2];
    u8* out = (u8*)args.out + (u64)part * args.m * args.out_stride;
    const u32 task = block * TEAMS + team;
    u32 token = (TAKES_ROWS ? block / args.slices : task / groups * args.repeats) * TOKENS;

    Rotation<ROUNDS> rotation;
    decltype(From::fetch(args, 0, 0, 0, false)) fetched[TOKENS];
    f32 values[TOKENS][4], factors[TOKENS] = {};
    u32 peaks[TOKENS] = {};
    const auto prepare = [&](u32 group) {
      rotation.load(tables, rounds, min(group, (args.k - 1) / GROUP));
      await_previous_kernel();
    };
    const auto fetch = [&](u32 token, u32 group, bool is_first, bool is_final) {
      UNROLL for (int t = 0; t < TOKENS; t++) {
        if constexpr (MEASURES_ROWS) {
          if (is_first) factors[t] = From::measure(args, token + t, shared.squares[t]);
        }
        fetched[t] = From::fetch(args, token + t, column_of(group), factors[t], is_final && part == 0);
      }
    };
    const auto widen = [&](u32 group) {
      UNROLL for (int t = 0; t < TOKENS; t++) From::widen(values[t], fetched[t], column_of(group) < args.k);
    };
    const auto rotate = [&](u32 group, bool is_first, bool is_final) {
      prepare(group), fetch(token, group, is_first, is_final), widen(group), rotation.apply(values);
    };
    const auto peak_of = [&](int t) {
      u32 peak = 0;
      UNROLL for (f32 value : values[t]) peak = max(peak, bit_cast<u32>(abs(value)));
      return peak;
    };
    const auto write = [&](u32 group) {
      UNROLL for (int t = 0; t < TOKENS; t++) {
        if constexpr (BY_TOKEN) {
          UNROLL for (f32& value : values[t]) value = to_f32(from_f32<bf16>(value));
        } else if constexpr (SCALES != Scales::NONE) {
          peaks[t] = wave_max<SCALES == Scales::GROUP ? GROUP_LANES : 8>(peak_of(t));
        }
      }
      UNROLL for (int t = 0; t < TOKENS; t++) {
        if constexpr (!SAME<To, void>)
          Store<To, SCALES>::four(values[t], peaks[t], args, out, token + t, column_of(group));
      }
    };
    const auto held = [&](u32 first, int t) -> Quad& {
      return shared.held[(first / TEAMS * TOKENS + t) * THREADS + thread_index()];
    };

    if constexpr (BY_TOKEN) {
      ROLLED for (u32 first = 0; first < groups; first += TEAMS) {
        rotate(first + team, first == 0, first < HELD * TEAMS);
        UNROLL for (int t = 0; t < TOKENS; t++) {
          peaks[t] = max(peaks[t], peak_of(t));
          const auto pair = [&](int i) { return pack2<bf16>(values[t][i], values[t][i + 1]); };
          if (first < HELD * TEAMS) held(first, t) = {pair(0), pair(2)};
        }
      }
      UNROLL for (int t = 0; t < TOKENS; t++) {
        const u32 peak = wave_max<GROUP_LANES>(peaks[t]);
        if (thread_index() % GROUP_LANES == 0) shared.peaks[t][team] = peak;
      }
      sync_block();
      UNROLL for (int t = 0; t < TOKENS; t++) peaks[t] = wave_max<TEAMS>(shared.peaks[t][thread_index() % TEAMS]);
    }
    if constexpr (TAKES_ROWS) {
      const u32 start = block % args.slices * TEAMS;
      ROLLED for (u32 first = start; first < groups; first += args.slices * TEAMS) {
        if (BY_TOKEN && first < HELD * TEAMS) {
          UNROLL for (int t = 0; t < TOKENS; t++) Source<bf16>::widen(values[t], held(first, t), true);
        } else {
          rotate(first + team, !BY_TOKEN && first == start, true);
        }
        write(first + team);
      }
    } else {
      const u32 group = task % groups;
      // A wave's first team has its lowest token. This branch also keeps the assembler from waiting before it divides.
      if (shuffle(token, 0) >= args.m) return;
      prepare(group), fetch(token, group, true, true);
      ROLLED for (u32 left = ROUNDS ? args.repeats : 1; left > 0; left--, token += TOKENS) {
        widen(group);
        if (left > 1) fetch(token + TOKENS, group, true, true);
        rotation.apply(values), write(group);
      }
    }
  }

  static DEV u32 column_of(u32 group) { return group * GROUP + thread_index() % GROUP_LANES * 4; }
};
