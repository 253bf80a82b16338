// Sorts the routes by expert, copies their rows of x into that order, and cuts each expert's run into segments of at
// most `segment_tokens`.
//
// It is a counting sort with a thread for each expert. Every block counts all the routes, which is cheaper than a
// second launch, and then places its own share of them. The order within a share may differ from call to call; the
// results do not, because a token's outputs never depend on its neighbours.

#include "../../linear/gpu/routes.cuh"

template <int MAX_EXPERTS>
struct Group {
  static constexpr int THREADS = MAX_EXPERTS, WAVES = THREADS / WAVE, AHEAD = 4;
  struct Shared {
    u32 earlier[MAX_EXPERTS], later[MAX_EXPERTS];  // the routes before this block's share, and the rest
    u32 wave_totals[2][WAVES];
  };

  static DEV void run(const GroupArgs& args, Shared& shared) {
    const u32 expert = thread_index(), start = block_index() * args.share;
    shared.earlier[expert] = shared.later[expert] = 0;
    sync_block();
    for (u32 first = thread_index(); first < args.m; first += AHEAD * THREADS) {
      u32 ids[AHEAD];
      UNROLL for (int i = 0; i < AHEAD; i++) ids[i] = *id_of(args, min<u32>(first + i * THREADS, args.m - 1));
      UNROLL for (int i = 0; i < AHEAD; i++) {
        const u32 route = first + i * THREADS;
        if (route < args.m && is_known(args, ids[i]))
          atomic_add((route < start ? shared.earlier : shared.later) + ids[i], 1);
      }
    }
    sync_block();

    const u32 count = shared.earlier[expert] + shared.later[expert], first = sum_before(count, shared.wave_totals[0]);
    u32* const places = shared.earlier;
    places[expert] += first;
    if (block_index() == 0) cut(args, shared, {expert, first, count});
    sync_block();

    for (u32 route = start + wave_index(); route < min(start + args.share, args.m); route += WAVES) {
      const u32 id = *id_of(args, route);
      if (id >= args.experts) continue;
      const u32 place = uniform(lane_index() == 0 ? atomic_add(places + id, 1) : 0);
      if (place >= args.m) continue;  // only if another stream has changed the ids since they were counted
      if (lane_index() == 0) ((u32*)args.routes)[place] = route;
      copy_row(args, route / args.fan_out, place);
    }
  }

  static DEV void cut(const GroupArgs& args, Shared& shared, Segment run) {
    const u32 pieces = ceil_div(run.tokens, args.segment_tokens), before = sum_before(pieces, shared.wave_totals[1]);
    Segments& segments = *(Segments*)args.segments;
    if (run.expert == THREADS - 1) segments.count = before + pieces;
    ROLLED for (u32 i = 0, done = 0; i < pieces; i++, done += args.segment_tokens) {
      segments.at(before + i) = {run.expert, run.first + done, min(args.segment_tokens, run.tokens - done)};
    }
  }

  // By one wave, with several loads in flight.
  static DEV void copy_row(const GroupArgs& args, u32 from, u32 to) {
    using Piece = Vec<u32, 4>;
    const u64 pieces = args.row_bytes / sizeof(Piece);
    const Piece* source = (const Piece*)((const u8*)args.x + from * args.x_stride);
    ROLLED for (u64 first = lane_index(); first < pieces; first += AHEAD * WAVE) {
      Piece loaded[AHEAD];
      UNROLL for (int i = 0; i < AHEAD; i++) loaded[i] = source[min(first + i * WAVE, pieces - 1)];
      UNROLL for (int i = 0; i < AHEAD; i++) {
        const Piece& words = loaded[i];  // copied whole, it would go through the stack on AMD
        if (first + i * WAVE >= pieces) continue;
        ((Piece*)args.sorted)[to * pieces + first + i * WAVE] = {words[0], words[1], words[2], words[3]};
      }
    }
  }

  // The sum of the values of the threads before this one.
  static DEV u32 sum_before(u32 value, u32 (&wave_totals)[WAVES]) {
    const int lane = lane_index(), wave = wave_index();
    u32 sum = value;
    UNROLL for (int distance = 1; distance < WAVE; distance *= 2) {
      const u32 earlier = shuffle(sum, max(lane - distance, 0));
      if (lane >= distance) sum += earlier;
    }
    if (lane == WAVE - 1) wave_totals[wave] = sum;
    sync_block();
    return sum - value + wave_sum(lane < wave ? wave_totals[lane] : 0);
  }
};
