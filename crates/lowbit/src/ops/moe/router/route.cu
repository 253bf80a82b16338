// A block sorts one token's experts: each thread counts those that beat its own, which takes no exchange among
// threads and the same time for any k. One wave then weighs the best.

#include "../../../kernel/rank.cuh"
#include "../../../kernel/strided.cuh"

template <int MAX_EXPERTS>
struct Route {
  static constexpr int THREADS = 256;
  static constexpr bool AWAITS_ITSELF = true;
  struct Shared {
    u64 candidates[MAX_EXPERTS];
    f32 sorted[MAX_EXPERTS];  // the logits
    f32 scales[MAX_EXPERTS];  // of the chosen, in that order
  };

  // An expert's score is its share over the whole.
  struct Scores {
    bool sigmoid;
    f32 peak = 0, whole = 1;

    DEV f32 share(f32 logit) const { return sigmoid ? times_sigmoid(1.f, logit) : exp2(LOG2_E * (logit - peak)); }
    // A whole wave calls it.
    template <class Logit>
    DEV f32 total(u32 count, Logit logit) const {
      f32 sum = 0;
      for (u32 i = lane_index(); i < count; i += WAVE) sum += share(logit(i));
      return wave_sum(sum);
    }
  };

  static DEV void run(const RouteArgs& args, Shared& shared) {
    start_next_kernel();
    const Row logits(args.logits, block_index()), weights(args.weights, block_index());
    logits.announce(thread_index(), args.experts), weights.announce(thread_index(), args.k);
    Row(args.selection_bias).announce(thread_index(), args.selection_bias.data ? args.experts : 0);
    Row(args.expert_scales).announce(thread_index(), args.expert_scales.data ? args.experts : 0);
    await_previous_kernel();

    const bool is_biased = args.selection_bias.data;
    Scores scores{args.sigmoid != 0};
    // With a bias the choice needs the softmax, which each wave takes for itself.
    if (is_biased && !args.sigmoid) {
      f32 peak = LOWEST;
      for (u32 expert = lane_index(); expert < args.experts; expert += WAVE) peak = max(peak, logits.get(expert));
      scores.peak = wave_max(peak);
      scores.whole = scores.total(args.experts, [&](u32 expert) { return logits.get(expert); });
    }
    for (u32 expert = thread_index(); expert < args.experts; expert += THREADS) {
      f32 key = logits.get(expert);
      if (is_biased) key = scores.share(key) / scores.whole + Row(args.selection_bias).get(expert);
      shared.candidates[expert] = candidate(key, expert);
    }
    sync_block();

    for (u32 expert = thread_index(); expert < args.experts; expert += THREADS) {
      const f32 logit = logits.get(expert);
      const f32 scale = args.expert_scales.data ? Row(args.expert_scales).get(expert) : 1.f;
      const u64 own = shared.candidates[expert];
      u32 place = 0;
      _Pragma("unroll 16") for (u32 other = 0; other < args.experts; other++) place += shared.candidates[other] > own;
      shared.sorted[place] = logit;
      if (place < args.k) {
        shared.scales[place] = args.scale * scale;
        ((u32*)args.ids)[block_index() * args.id_strides[0] + place * args.id_strides[1]] = expert;
      }
    }
    sync_block();

    if (wave_index() != 0) return;
    const auto sorted = [&](u32 place) { return shared.sorted[place]; };
    if (!is_biased && !args.sigmoid) {
      scores.peak = sorted(0);
      if (!args.renormalize || args.epsilon != 0) scores.whole = scores.total(args.experts, sorted);
    }
    const f32 divisor = args.renormalize ? scores.total(args.k, sorted) + args.epsilon * scores.whole : scores.whole;
    for (u32 place = lane_index(); place < args.k; place += WAVE) {
      weights.set(place, scores.share(sorted(place)) / divisor * shared.scales[place]);
    }
  }
};
