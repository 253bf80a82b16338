// The first launch of a draw, which spreads over the whole GPU: 32 lanes sum up each part of each row.

#include "row.cuh"

template <class Logit>
struct Summarize {
  static constexpr int THREADS = 256, LANES = PART / CHUNK;
  struct Shared {};

  static DEV Best best(Best own) {
    const f32 value = wave_max<LANES>(own.value);
    return {value, ~wave_max<LANES>(~(own.value == value ? own.token : NO_TOKEN))};
  }

  static DEV void run(const SampleArgs& args, Shared&) {
    const u32 row_blocks = (args.vocab - 1) / (THREADS * CHUNK) + 1;
    const SampledRow<Logit> row(args, block_index() / row_blocks);
    if (row.has_bad_slot) return;
    const u32 first = (block_index() % row_blocks * THREADS + thread_index()) * CHUNK;
    const Chunk given = row.given(first, row.logits.fetch(first, args.vocab)), adjusted = row.adjusted(first, given);

    f32 top = LOWEST, total = 0, mass = 0;
    Best peak{-INFINITE}, winner{0};
    UNROLL for (int e = 0; e < CHUNK; e++) {
      top = max(top, given[e]);
      if (adjusted[e] > peak.value) peak = {adjusted[e], first + e};
    }
    top = wave_max<LANES>(top), peak = best(peak);
    // A NaN or an infinity makes this a NaN.
    UNROLL for (int e = 0; e < CHUNK; e++) total += exp2((given[e] - top) * LOG2_E);
    if (row.settings.scale != 0) {
      UNROLL for (int e = 0; e < CHUNK; e++) {
        const f32 weight = row.weight(adjusted[e], max(peak.value, LOWEST));
        mass += weight;
        row.enter(winner, first + e, weight);
      }
      mass = wave_sum<LANES>(mass), winner = best(winner);
    }
    total = wave_sum<LANES>(total);
    if (first % PART == 0 && first < args.vocab) row.summaries[first / PART] = {top, total, peak, mass, winner};
  }
};
