// A row of logits with its settings, as both launches of a draw see it. mod.rs explains the race.

#pragma once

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

constexpr u32 NO_TOKEN = ~0u;

// A token, and what it won with. Of equal values the lower token wins.
struct Best {
  f32 value;
  u32 token = NO_TOKEN;
};

// A row is summed up in parts of so many tokens. As in gpu.rs.
constexpr u32 PART = 32 * CHUNK;

struct alignas(16) Summary {
  // The largest logit as it was given, and the sum of the exponentials of all less that.
  f32 top, total;
  // The largest adjusted logit.
  Best peak;
  // The weights' sum and the winner of a race among all the part's tokens, where that peak has a weight of one.
  f32 mass;
  Best winner;
};

template <class Logit>
struct SampledRow {
  const SampleArgs& args;
  const RowSettings settings;
  Row logits;
  Summary* const summaries;
  // Null for a row that has none.
  const u32* mask = nullptr;
  u32* counts = nullptr;
  bool has_bad_slot = false;

  DEV SampledRow(const SampleArgs& args, u64 row)
      : args(args),
        settings(*(const RowSettings*)((const u32*)args.settings + row * args.settings_stride)),
        logits(args.logits, row),
        summaries((Summary*)args.summaries + row * args.parts) {
    // With the type known, the loads of the others take no registers.
    logits.type = logits.of<Logit>().type;
    if (settings.flags & RowSettings::MASKED) {
      has_bad_slot |= settings.slot >= args.mask_slots;
      mask = (const u32*)args.masks + settings.slot * args.mask_stride;
    }
    if (settings.flags & RowSettings::PENALIZED) {
      has_bad_slot |= settings.slot >= args.count_slots;
      counts = (u32*)args.counts + settings.slot * args.count_stride;
    }
  }

  DEV f32 adjust(u32 token, f32 logit) const {
    if (mask && !(mask[token / 32] >> token % 32 & 1)) return -INFINITE;
    const u32 count = counts ? counts[token] : 0, drawn = count & ~RowSettings::IN_PROMPT;
    if (count) logit = logit > 0 ? logit / settings.repetition : logit * settings.repetition;
    return drawn ? logit - (settings.presence + settings.frequency * drawn) : logit;
  }

  // The logits of the chunk from `first` on, as they were given. Past the end of the row they are minus infinity.
  DEV Chunk given(u32 first, Fetched fetched) const {
    Chunk chunk = logits.widen(fetched);
    if (first + CHUNK > args.vocab) {
      UNROLL for (int e = 0; e < CHUNK; e++) chunk[e] = first + e < args.vocab ? chunk[e] : -INFINITE;
    }
    return chunk;
  }

  // The same after the mask and the penalties.
  DEV Chunk adjusted(u32 first, Chunk chunk) const {
    if (mask || counts) {
      UNROLL for (int e = 0; e < CHUNK; e++) chunk[e] = adjust(min(first + e, args.vocab - 1), chunk[e]);
    }
    return chunk;
  }

  DEV f32 weight(f32 logit, f32 peak) const { return exp2((logit - peak) * settings.scale); }

  // Lets a token race against the fastest so far.
  DEV void enter(Best& fastest, u32 token, f32 weight) const {
    const f32 number = settings.uniform_of(token);
    // A waiting time is longer than its uniform number, so few tokens need theirs.
    if (weight > fastest.value * number) {
      const f32 speed = weight * reciprocal(waiting_time(number));
      if (speed > fastest.value) fastest = {speed, token};
    }
  }
};
