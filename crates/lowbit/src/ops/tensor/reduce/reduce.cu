// A result's elements are cut into pieces, so that a few long reductions still spread over the GPU; a second launch
// then reduces the pieces' results. In a block, `lanes` threads that are `lane_step` apart share a piece, and join what
// they found in a fixed tree. A vector holds WIDTH elements of one result or, if it runs ACROSS, one of WIDTH results.

#pragma once

#include "../../../kernel/elements/elements.cuh"
#include "../../../kernel/elements/math.cuh"
#include "../../../kernel/elements/walk.cuh"
#include "../../../kernel/strided.cuh"

enum class Reduction { Sum, Min, Max, AbsMax, ArgMin, ArgMax };

template <Reduction R, class C, class T, int WIDTH, bool ACROSS>
struct Reduce {
  static constexpr int THREADS = 256, RESULTS = ACROSS ? WIDTH : 1, ALONG = WIDTH / RESULTS;
  // Left to itself, NVRTC would spill to fit more blocks.
  static constexpr int MIN_BLOCKS = ACROSS ? 2 : 0;
  static constexpr int IN_FLIGHT = SAME<T, Any> ? 1 : 4;
  static constexpr bool PLACES = R == Reduction::ArgMin || R == Reduction::ArgMax;
  using X = Elements<T, WIDTH>;

  struct Found {
    C value;
    u32 place;
  };
  struct Shared {
    Found of_threads[THREADS];
  };

  // The least is found as the greatest, in the reverse order. Doing this twice gives a result back.
  static DEV C prepare(C x) {
    if constexpr (R == Reduction::AbsMax) {
      return abs(x);
    } else if constexpr (R == Reduction::Min || R == Reduction::ArgMin) {
      return IS_REAL<C> ? -x : -1 - x;
    } else {
      return x;
    }
  }

  static DEV Found join(Found a, Found b) {
    using Wrapping = Either<IS_REAL<C>, C, u64>;
    if (R == Reduction::Sum) return {(C)((Wrapping)a.value + b.value), 0};
    const bool nan = b.value != b.value, ties = b.value == a.value || (nan && a.value != a.value);
    const bool wins = PLACES && ties ? b.place < a.place : b.value > a.value || nan;
    return {wins ? b.value : a.value, wins ? b.place : a.place};
  }

  static DEV Found exchange(Found own, u32 mask, Shared& shared) {
    if (mask < WAVE) {
      auto words = bit_cast<Vec<u32, sizeof(C) / 4>>(own.value);
      UNROLL for (u32& word : words.items) word = shuffle_xor(word, mask);
      return {bit_cast<C>(words), PLACES ? shuffle_xor(own.place, mask) : 0};
    }
    sync_block();
    shared.of_threads[thread_index()] = own;
    sync_block();
    return shared.of_threads[thread_index() ^ mask];
  }

  static DEV void run(const ReduceArgs& args, Shared& shared, u32 block = block_index()) {
    const u32 lanes = args.lanes, lane = thread_index() / args.lane_step % lanes, piece = block % args.pieces;
    const u32 slot = args.lane_step == 1 ? thread_index() / lanes : thread_index() % args.lane_step;
    const Spot<2, RESULTS> results(args.kept, (u64)(block / args.pieces) * (THREADS / lanes) + slot);
    const u64 end = results.len ? min((piece + 1) * args.piece_len, args.over.count) : 0;

    Found found[RESULTS];
    // A piece can be empty, so `prepare` must make of this a value that loses in the second launch too.
    const C least = !IS_REAL<C> ? (C)(i64)(1ull << 63) : R == Reduction::AbsMax ? 0 : (C)-INFINITE;
    UNROLL for (Found& each : found) each = {R == Reduction::Sum ? 0 : least, ~0u};
    const auto add = [&](const typename X::Held& held, u32 place, int len) {
      const auto values = X::template widen<C>(args.x, held);
      UNROLL for (int e = 0; e < WIDTH; e++) {
        // What lies past a vector's end is zero, which a sum may add.
        if ((R == Reduction::Sum && !SAME<T, Any>) || e < len) {
          found[e % RESULTS] = join(found[e % RESULTS], {prepare(values[e]), place + e % ALONG});
        }
      }
    };

    u64 first = piece * args.piece_len + lane;
    // Whole vectors at even steps need no tests. The host asks for wide ones only where they are aligned.
    if constexpr (WIDTH > 1) {
      const u64 whole = args.over.rank == 1 && results.len == RESULTS ? min(end, args.over.row_len / ALONG) : 0;
      const u64 step = args.over.dims[0].strides[0];
      ROLLED for (; first + lanes * (IN_FLIGHT - 1) < whole; first += lanes * IN_FLIGHT) {
        typename X::Held held[IN_FLIGHT];
        const T* start = (const T*)args.x.data + results.at[0] + first * step;
        UNROLL for (int v = 0; v < IN_FLIGHT; v++) held[v] = *(const typename X::Held*)(start + v * (lanes * step));
        UNROLL for (int v = 0; v < IN_FLIGHT; v++) add(held[v], (first + v * lanes) * ALONG, WIDTH);
      }
    }
    for (; first < end; first += lanes * IN_FLIGHT) {
      typename X::Held held[IN_FLIGHT];
      u32 places[IN_FLIGHT];
      int lens[IN_FLIGHT];
      UNROLL for (int v = 0; v < IN_FLIGHT; v++) {
        const Spot<1, ALONG> spot(args.over, first + v * lanes);
        const u64 at = results.at[0] + spot.at[0];
        lens[v] = first + v * lanes >= end ? 0 : ACROSS ? results.len : spot.len;
        held[v] = X::fetch(args.x, at, lens[v]);
        places[v] = PLACES && SAME<T, Any> && args.places_in ? ((const u32*)args.places_in)[at] : spot.first;
      }
      UNROLL for (int v = 0; v < IN_FLIGHT; v++) add(held[v], places[v], lens[v]);
    }

    for (u32 mask = args.lane_step; mask < args.lane_step * lanes; mask *= 2) {
      UNROLL for (Found& each : found) each = join(each, exchange(each, mask, shared));
    }
    UNROLL for (int r = 0; r < RESULTS; r++) {
      if (lane != 0 || r >= results.len) continue;
      const u64 at = results.at[1] + r * args.out.step + piece;
      const C value = IS_REAL<C> && R == Reduction::Sum ? found[r].value / scalar<C>(args.divisor) : found[r].value;
      if (PLACES && args.places_out) ((u32*)args.places_out)[at] = found[r].place;
      if (PLACES && !args.places_out) {
        set<i64>(args.out, at, found[r].place);
      } else {
        set(args.out, at, prepare(value));
      }
    }
  }
};
