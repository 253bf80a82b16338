// Blocks sort runs of a row in shared memory, and each later launch merges pairs of runs. Only the first `kept` entries
// of a run can be among the first `kept` of its row, so the rest are dropped. All entries differ, by their places.

#include "../../../kernel/elements/elements.cuh"
#include "../../../kernel/elements/walk.cuh"

template <class C>
struct alignas(2 * sizeof(C)) Entry {
  using Rank = Either<sizeof(C) == 4, u32, u64>;
  Rank rank;
  u32 place;

  static DEV Entry of(C value, u32 place, bool descending) {
    constexpr Rank SIGN = ~(~Rank(0) >> 1);
    const Rank bits = bit_cast<Rank>(value);
    const Rank rank = !IS_REAL<C> ? bits ^ SIGN : value != value ? ~Rank(0) : value < 0 ? -bits : bits | SIGN;
    return {descending ? ~rank : rank, place};
  }
  DEV bool precedes(const Entry& other) const { return rank != other.rank ? rank < other.rank : place < other.place; }
};

// The runs of all rows are counted through.
struct Run {
  u64 row, number;
  Spot<2> spot;

  DEV Run(const SortArgs& args, u64 index) : row(index), number(take_digit(row, args.runs)), spot(args.rows, row) {}

  DEV u32 len(const SortArgs& args, u64 of) const {
    return spot.len && of * args.span < args.len ? min<u64>(args.len - of * args.span, args.span) : 0;
  }

  // Puts an entry at a position of the new run that begins with the old run `first`.
  template <class C>
  DEV void put(const SortArgs& args, u64 first, u32 position, Entry<C> entry) const {
    if (position >= args.kept) return;
    if (args.to) {
      ((Entry<C>*)args.to)[row * args.len + first * args.span + position] = entry;
    } else {
      set<i64>(args.places, spot.at[1] + position * args.places.step, entry.place);
    }
  }
};

// A bitonic network over each of the runs that fit in a tile.
template <class C, u32 TILE>
struct SortRuns {
  static constexpr int THREADS = 256;
  struct Shared {
    Entry<C> entries[TILE];
  };

  static DEV void run(const SortArgs& args, Shared& shared) {
    const u32 span = args.span;
    const auto run_of = [&](u32 i) { return Run(args, (u64)block_index() * (TILE / span) + i / span); };
    ROLLED for (u32 i = thread_index(); i < TILE; i += THREADS) {
      const Run run = run_of(i);
      const u32 place = run.number * span + i % span;
      Entry<C> entry = {~typename Entry<C>::Rank(0), ~0u};
      if (i % span < run.len(args, run.number)) {
        entry = Entry<C>::of(get<C>(args.x, run.spot.at[0] + place * args.x.step), place, args.descending);
      }
      shared.entries[i] = entry;
    }
    for (u32 size = 2; size <= span; size *= 2) {
      for (u32 half = size / 2; half > 0; half /= 2) {
        sync_block();
        UNROLL for (u32 n = 0; n < TILE / 2 / THREADS; n++) {
          const u32 pair = n * THREADS + thread_index(), i = pair + (pair & -half);
          const u32 j = i ^ (2 * half == size ? size - 1 : half);
          const Entry<C> first = shared.entries[i], second = shared.entries[j];
          if (second.precedes(first)) shared.entries[i] = second, shared.entries[j] = first;
        }
      }
    }
    sync_block();
    ROLLED for (u32 i = thread_index(); i < TILE; i += THREADS) {
      const Run run = run_of(i);
      if (i % span < run.len(args, run.number)) run.put(args, run.number, i % span, shared.entries[i]);
    }
  }
};

// A thread finds its entry's new position by a binary search in the other run of its pair.
template <class C, u32 TILE>
struct MergeRuns {
  static constexpr int THREADS = 256;
  struct Shared {};

  static DEV void run(const SortArgs& args, Shared&) {
    u64 index = (u64)block_index() * THREADS + thread_index();
    const u32 slot = take_digit(index, args.slots);
    const Run run(args, index);
    if (slot >= run.len(args, run.number)) return;
    const auto* row = (const Entry<C>*)args.from + run.row * args.len;
    const Entry<C> own = row[run.number * args.span + slot];
    u32 before = 0;
    for (u32 end = min(run.len(args, run.number ^ 1), args.kept); before < end;) {
      const u32 middle = (before + end) / 2;
      if (row[(run.number ^ 1) * args.span + middle].precedes(own)) {
        before = middle + 1;
      } else {
        end = middle;
      }
    }
    run.put(args, run.number & ~1ull, slot + before, own);
  }
};
