// The second launch of a draw: a block chooses one row's token from the summaries of its parts. Top-k, top-p and min-p
// take further passes, over those parts that have a logit large enough to matter.

#include "../../kernel/rank.cuh"
#include "row.cuh"

template <class Logit>
struct Sample {
  // Twice the threads would have too few registers each.
  static constexpr int THREADS = 512, MIN_BLOCKS = 1, WAVES = THREADS / WAVE, DIGIT_BITS = 11, BINS = 1 << DIGIT_BITS;

  struct Shared {
    u32 of_waves[WAVES];
    u32 bins[BINS];
  };

  // The tokens that pass a floor: their weights' sum, and the winner of their race.
  struct Race {
    f32 mass;
    u32 winner;
  };

  const SampleArgs& args;
  Shared& shared;
  const SampledRow<Logit> row;

  template <class T, class Combine>
  DEV T reduce(T value, Combine combine) const {
    value = wave_reduce(value, combine);
    sync_block();
    if (lane_index() == 0) shared.of_waves[thread_index() / WAVE] = bit_cast<u32>(value);
    sync_block();
    return wave_reduce<WAVES>(bit_cast<T>(shared.of_waves[lane_index() % WAVES]), combine);
  }
  template <class T>
  DEV T sum(T value) const {
    return reduce(value, [](T a, T b) { return a + b; });
  }
  template <class T>
  DEV T least(T value) const {
    return reduce(value, [](T a, T b) { return min(a, b); });
  }
  DEV Best best(Best own) const {
    const f32 value = -least(-own.value);
    return {value, least(own.value == value ? own.token : NO_TOKEN)};
  }

  template <class Visit>
  DEV void for_each_summary(Visit visit) const {
    ROLLED for (u32 part = thread_index(); part < args.parts; part += THREADS) visit(row.summaries[part]);
  }

  // Calls `visit` with this thread's chunks, in order: each one's first token, its logits as they were given, and the
  // adjusted ones. It may leave out those whose adjusted logits are all below `floor`.
  template <class Visit>
  DEV void for_each_chunk(f32 floor, Visit visit) const {
    constexpr u32 STRIDE = THREADS * CHUNK;
    const auto next_from = [&](u32 first) {
      while (first < args.vocab && row.summaries[first / PART].peak.value < floor) first += STRIDE;
      return first;
    };
    u32 next = next_from(thread_index() * CHUNK);
    Fetched fetched = row.logits.fetch(next, args.vocab);
    ROLLED while (next < args.vocab) {
      const u32 first = next;
      const Chunk given = row.given(first, fetched);
      next = next_from(first + STRIDE);
      fetched = row.logits.fetch(next, args.vocab);
      visit(first, given, row.adjusted(first, given));
    }
  }

  // A number that k logits reach, given the largest of each thread's parts: the k-th largest of those.
  DEV f32 bound_of_kth(u32 k, f32 own_peak) const {
    if (k > THREADS) return -INFINITE;
    shared.bins[thread_index()] = bit_cast<u32>(own_peak);
    sync_block();
    u32 above = 0;
    for (int other = 0; other < THREADS; other++) above += bit_cast<f32>(shared.bins[other]) > own_peak;
    return least(above < k ? own_peak : INFINITE);
  }

  // The k-th largest adjusted logit, by radix selection. It is known to be at least `bound`.
  DEV f32 kth_largest(u32 k, f32 bound) const {
    u32 prefix = 0;
    ROLLED for (int high = 32; high > 0; high -= DIGIT_BITS) {
      const int low = max(high - DIGIT_BITS, 0);
      for (u32 bin = thread_index(); bin < BINS; bin += THREADS) shared.bins[bin] = 0;
      sync_block();
      for_each_chunk(bound, [&](u32, const Chunk&, const Chunk& adjusted) {
        UNROLL for (int e = 0; e < CHUNK; e++) {
          const u64 rank = rank_of(adjusted[e]);
          if (adjusted[e] >= bound && (rank ^ prefix) >> high == 0) {
            atomic_add(shared.bins + (rank >> low & ((1 << (high - low)) - 1)), 1);
          }
        }
      });
      sync_block();
      const auto count_from = [&](u32 digit) {
        u32 count = 0;
        for (u32 bin = thread_index(); bin < BINS; bin += THREADS) count += bin >= digit ? shared.bins[bin] : 0;
        return sum(count);
      };
      u32 digit = 0;
      ROLLED for (u32 bit = BINS / 2; bit > 0; bit /= 2) digit |= count_from(digit | bit) >= k ? bit : 0;
      k -= count_from(digit + 1);
      prefix |= digit << low;
    }
    return value_of_rank(prefix);
  }

  // Among the tokens whose adjusted logits are above `floor`, or if `inclusive` at least that.
  DEV Race race(f32 peak, f32 floor, bool inclusive) const {
    f32 mass = 0;
    Best own{0};
    for_each_chunk(floor, [&](u32 first, const Chunk&, const Chunk& adjusted) {
      UNROLL for (int e = 0; e < CHUNK; e++) {
        if (inclusive ? adjusted[e] < floor : adjusted[e] <= floor) continue;
        const f32 weight = row.weight(adjusted[e], peak);
        mass += weight;
        if (weight >= row.settings.min_p) row.enter(own, first + e, weight);
      }
    });
    return {sum(mass), best(own).token};
  }

  // The race among all tokens, which is one among the winners of the parts. It knows nothing of min-p.
  DEV Race race_of_parts(f32 peak) const {
    f32 mass = 0;
    Best own{0};
    for_each_summary([&](const Summary& part) {
      const f32 weight = row.weight(part.peak.value, peak);
      mass += weight * part.mass;
      if (weight * part.winner.value > own.value) own = {weight * part.winner.value, part.winner.token};
    });
    return {sum(mass), best(own).token};
  }

  // The mass of a race alone. It takes no random numbers, and most winners need no more to be accepted.
  DEV f32 mass_above(f32 peak, f32 floor) const {
    f32 mass = 0;
    for_each_chunk(floor, [&](u32, const Chunk&, const Chunk& adjusted) {
      UNROLL for (int e = 0; e < CHUNK; e++) mass += adjusted[e] > floor ? row.weight(adjusted[e], peak) : 0;
    });
    return sum(mass);
  }

  // `own_peak` is the largest adjusted logit of this thread's parts, and `peak` of all.
  DEV u32 draw(f32 peak, f32 own_peak) const {
    const RowSettings& settings = row.settings;
    Race latest;
    if (settings.top_k > 0 && settings.top_k < args.vocab) {
      latest = race(peak, max(LOWEST, kth_largest(settings.top_k, bound_of_kth(settings.top_k, own_peak))), true);
    } else {
      latest = race_of_parts(peak);
    }
    const f32 nucleus = settings.top_p * latest.mass;
    ROLLED while (latest.winner != NO_TOKEN) {
      const f32 floor = row.adjust(latest.winner, row.logits.get(latest.winner));
      const bool is_likely = row.weight(floor, peak) >= settings.min_p;
      if (is_likely && (settings.top_p >= 1 || mass_above(peak, floor) < nucleus)) break;
      latest = race(peak, floor, false);
    }
    return latest.winner;
  }

  DEV void report(u32 column, u32 token, f32 log_prob) const {
    if (thread_index() != 0) return;
    ((u32*)args.tokens)[block_index() * args.token_stride + column] = token;
    Row(args.log_probs, block_index()).set(column, log_prob);
  }

  DEV void report_alternatives(f32 log_total) const {
    Best previous{INFINITE, 0};
    ROLLED for (u32 column = 1; column <= min(row.settings.alternatives, args.max_alternatives); column++) {
      Best own{-INFINITE};
      for_each_chunk(-INFINITE, [&](u32 first, const Chunk& given, const Chunk&) {
        UNROLL for (int e = 0; e < CHUNK; e++) {
          const bool is_later = given[e] < previous.value || (given[e] == previous.value && first + e > previous.token);
          if (is_later && (given[e] > own.value || own.token == NO_TOKEN)) own = {given[e], first + e};
        }
      });
      previous = best(own);
      report(column, previous.token, previous.value - log_total);
    }
  }

  DEV void sample() const {
    if (row.has_bad_slot) return report(0, 0, NOT_A_NUMBER);
    f32 own_top = LOWEST, own_total = 0;
    Best own{-INFINITE};
    for_each_summary([&](const Summary& part) {
      own_top = max(own_top, part.top);
      if (part.peak.value > own.value) own = part.peak;
    });
    const f32 top = -least(-own_top);
    for_each_summary([&](const Summary& part) { own_total += part.total * exp2((part.top - top) * LOG2_E); });
    const f32 log_total = top + log2(sum(own_total)) / LOG2_E;
    const Best peak = best(own);
    if (!(abs(log_total) < INFINITE && abs(peak.value) < INFINITE)) return report(0, 0, NOT_A_NUMBER);

    const u32 token = row.settings.scale == 0 ? peak.token : draw(peak.value, own.value);
    if (token >= args.vocab) return report(0, 0, NOT_A_NUMBER);
    report(0, token, row.logits.get(token) - log_total);
    report_alternatives(log_total);
    sync_block();
    if (row.counts && thread_index() == 0) row.counts[token]++;
  }

  static DEV void run(const SampleArgs& args, Shared& shared) { Sample{args, shared, {args, block_index()}}.sample(); }
};
