// A block sorts one token's experts: each thread counts those that beat its own, which takes no exchange among
// threads and the same time for any k. One wave then takes the softmax over the best.

#include "../../../kernel/rank.cuh"
#include "../../../kernel/strided.cuh"

template <int MAX_EXPERTS>
struct Route {
  static constexpr int THREADS = 256;
  struct Shared {
    u64 candidates[MAX_EXPERTS];
    f32 sorted[MAX_EXPERTS];
  };

  static DEV void run(const RouteArgs& args, Shared& shared) {
    const Row logits(args.logits, block_index());
    for (u32 expert = thread_index(); expert < args.experts; expert += THREADS) {
      shared.candidates[expert] = candidate(logits.get(expert), expert);
    }
    sync_block();

    for (u32 expert = thread_index(); expert < args.experts; expert += THREADS) {
      const f32 logit = logits.get(expert);
      const u64 own = shared.candidates[expert];
      u32 place = 0;
      _Pragma("unroll 16") for (u32 other = 0; other < args.experts; other++) place += shared.candidates[other] > own;
      shared.sorted[place] = logit;
      if (place < args.k) ((u32*)args.ids)[block_index() * args.id_strides[0] + place * args.id_strides[1]] = expert;
    }
    sync_block();

    if (wave_index() != 0) return;
    const auto share = [&](u32 place) { return exp2(LOG2_E * (shared.sorted[place] - shared.sorted[0])); };
    f32 total = 0;
    for (u32 place = lane_index(); place < args.sharing; place += WAVE) total += share(place);
    total = wave_sum(total);
    const Row weights(args.weights, block_index());
    for (u32 place = lane_index(); place < args.k; place += WAVE) weights.set(place, share(place) / total);
  }
};
