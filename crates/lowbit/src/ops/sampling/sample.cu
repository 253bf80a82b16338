// A block samples one row, in a few passes over its logits, which stay in L2. mod.rs explains the race.

#include "../../kernel/rank.cuh"
#include "../../kernel/strided.cuh"

// As in settings.rs.
struct RowSettings {
  f32 scale;
  u32 top_k;
  f32 top_p, min_p, repetition, presence, frequency;
  u32 keys[2], slot, flags, alternatives;

  static constexpr u32 MASKED = 1, PENALIZED = 2, IN_PROMPT = 1u << 31;

  static DEV u32 mix(u32 x) {
    x = (x ^ x >> 16) * 0x85EBCA6B;
    x = (x ^ x >> 13) * 0xC2B2AE35;
    return x ^ x >> 16;
  }
  DEV f32 uniform_of(u32 token) const {
    return min(((f32)mix(mix(token ^ keys[0]) + keys[1]) + 0.5f) * 0x1p-32f, 1 - 0x1p-24f);
  }
};

// -ln(1 - x). The winner's is small, and there the logarithm would lose its digits.
DEV f32 waiting_time(f32 x) {
  return x < 1.f / 32 ? x * fma(x, fma(x, fma(x, 1.f / 4, 1.f / 3), 1.f / 2), 1.f) : -log2(1 - x) / LOG2_E;
}

template <class Logit>
struct Sample {
  // Twice the threads would have too few registers each.
  static constexpr int THREADS = 512, MIN_BLOCKS = 1, WAVES = THREADS / WAVE, DIGIT_BITS = 11, BINS = 1 << DIGIT_BITS;
  static constexpr u32 NO_TOKEN = ~0u;

  struct Shared {
    u32 of_waves[WAVES];
    u32 bins[BINS];
  };

  // A token, and what it won with. Of equal values the lower token wins.
  struct Best {
    f32 value;
    u32 token = NO_TOKEN;
  };

  // The tokens that pass a floor: their weights' sum, and the winner of their race.
  struct Race {
    f32 mass;
    u32 winner;
  };

  const SampleArgs& args;
  Shared& shared;
  const RowSettings settings;
  const Row logits;
  // Null for a row that has none.
  const u32* mask = nullptr;
  u32* counts = nullptr;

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

  DEV f32 adjust(u32 token, f32 logit) const {
    if (mask && !(mask[token / 32] >> token % 32 & 1)) return -INFINITE;
    const u32 count = counts ? counts[token] : 0, drawn = count & ~RowSettings::IN_PROMPT;
    if (count) logit = logit > 0 ? logit / settings.repetition : logit * settings.repetition;
    return drawn ? logit - (settings.presence + settings.frequency * drawn) : logit;
  }

  // Calls `visit` with each of this thread's chunks, in order: its first token, its logits as they were given, and
  // those after the mask and the penalties. Past the end of the row they are minus infinity.
  template <class Visit>
  DEV void for_each_chunk(Visit visit) const {
    constexpr u32 STRIDE = THREADS * CHUNK;
    Fetched next = logits.fetch(thread_index() * CHUNK, args.vocab);
    ROLLED for (u32 first = thread_index() * CHUNK; first < args.vocab; first += STRIDE) {
      Chunk given = logits.widen(next);
      next = logits.fetch(first + STRIDE, args.vocab);
      if (first + CHUNK > args.vocab) {
        UNROLL for (int e = 0; e < CHUNK; e++) given[e] = first + e < args.vocab ? given[e] : -INFINITE;
      }
      Chunk adjusted = given;
      if (mask || counts) {
        UNROLL for (int e = 0; e < CHUNK; e++) adjusted[e] = adjust(min(first + e, args.vocab - 1), given[e]);
      }
      visit(first, given, adjusted);
    }
  }

  // The k-th largest adjusted logit, by radix selection. It is known to be at least `bound`.
  DEV f32 kth_largest(u32 k, f32 bound) const {
    u32 prefix = 0;
    ROLLED for (int high = 32; high > 0; high -= DIGIT_BITS) {
      const int low = max(high - DIGIT_BITS, 0);
      for (u32 bin = thread_index(); bin < BINS; bin += THREADS) shared.bins[bin] = 0;
      sync_block();
      for_each_chunk([&](u32, const Chunk&, const Chunk& adjusted) {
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
    for_each_chunk([&](u32 first, const Chunk&, const Chunk& adjusted) {
      UNROLL for (int e = 0; e < CHUNK; e++) {
        if (inclusive ? adjusted[e] < floor : adjusted[e] <= floor) continue;
        const f32 weight = exp2((adjusted[e] - peak) * settings.scale), number = settings.uniform_of(first + e);
        mass += weight;
        // A waiting time is longer than its uniform number, so few tokens need theirs.
        if (weight > own.value * number && weight >= settings.min_p) {
          const f32 speed = weight * reciprocal(waiting_time(number));
          if (speed > own.value) own = {speed, first + e};
        }
      }
    });
    return {sum(mass), best(own).token};
  }

  // The mass of such a race alone. It takes no random numbers, and most winners need no more to be accepted.
  DEV f32 mass_above(f32 peak, f32 floor) const {
    f32 mass = 0;
    for_each_chunk([&](u32, const Chunk&, const Chunk& adjusted) {
      UNROLL for (int e = 0; e < CHUNK; e++) {
        mass += adjusted[e] > floor ? exp2((adjusted[e] - peak) * settings.scale) : 0;
      }
    });
    return sum(mass);
  }

  // `own_peak` is the largest of this thread's adjusted logits, and `peak` of all.
  DEV u32 draw(f32 peak, f32 own_peak) const {
    f32 floor = LOWEST;
    if (settings.top_k > 0 && settings.top_k < args.vocab) {
      // Every thread has a logit that reaches the least of their peaks, which spares most of the atomics.
      const f32 bound = settings.top_k <= THREADS ? least(own_peak) : -INFINITE;
      floor = max(floor, kth_largest(settings.top_k, bound));
    }
    Race latest = race(peak, floor, true);
    const f32 nucleus = settings.top_p * latest.mass;
    ROLLED while (latest.winner != NO_TOKEN && settings.top_p < 1) {
      floor = adjust(latest.winner, logits.get(latest.winner));
      if (mass_above(peak, floor) < nucleus) break;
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
    ROLLED for (u32 column = 1; column <= min(settings.alternatives, args.max_alternatives); column++) {
      Best own{-INFINITE};
      for_each_chunk([&](u32 first, const Chunk& given, const Chunk&) {
        UNROLL for (int e = 0; e < CHUNK; e++) {
          const bool is_later = given[e] < previous.value || (given[e] == previous.value && first + e > previous.token);
          if (is_later && (given[e] > own.value || own.token == NO_TOKEN)) own = {given[e], first + e};
        }
      });
      previous = best(own);
      report(column, previous.token, previous.value - log_total);
    }
  }

  DEV void sample() {
    if (settings.flags & RowSettings::MASKED) {
      if (settings.slot >= args.mask_slots) return report(0, 0, NOT_A_NUMBER);
      mask = (const u32*)args.masks + settings.slot * args.mask_stride;
    }
    if (settings.flags & RowSettings::PENALIZED) {
      if (settings.slot >= args.count_slots) return report(0, 0, NOT_A_NUMBER);
      counts = (u32*)args.counts + settings.slot * args.count_stride;
    }

    // An online softmax of the logits as they were given, beside the search for the largest adjusted one.
    f32 own_top = LOWEST, own_total = 0;
    Best own{-INFINITE};
    for_each_chunk([&](u32 first, const Chunk& given, const Chunk& adjusted) {
      f32 top = own_top;
      UNROLL for (int e = 0; e < CHUNK; e++) top = larger(top, given[e]);
      own_total *= exp2((own_top - top) * LOG2_E);
      own_top = top;
      UNROLL for (int e = 0; e < CHUNK; e++) {
        own_total += exp2((given[e] - top) * LOG2_E);
        if (adjusted[e] > own.value) own = {adjusted[e], first + e};
      }
    });
    const f32 top = -least(-own_top), total = sum(own_total * exp2((own_top - top) * LOG2_E));
    const f32 log_total = top + log2(total) / LOG2_E;
    const Best peak = best(own);
    if (!(abs(log_total) < INFINITE && abs(peak.value) < INFINITE)) return report(0, 0, NOT_A_NUMBER);

    const u32 token = settings.scale == 0 ? peak.token : draw(peak.value, own.value);
    if (token >= args.vocab) return report(0, 0, NOT_A_NUMBER);
    report(0, token, logits.get(token) - log_total);
    report_alternatives(log_total);
    sync_block();
    if (counts && thread_index() == 0) counts[token]++;
  }

  static DEV void run(const SampleArgs& args, Shared& shared) {
    const u32* words = (const u32*)args.settings + block_index() * args.settings_stride;
    Row logits(args.logits, block_index());
    // With the type known, the loads of the others take no registers.
    logits.type = logits.of<Logit>().type;
    Sample{args, shared, *(const RowSettings*)words, logits}.sample();
  }
};
