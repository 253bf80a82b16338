// Sorts the routes by expert, and cuts each expert's run into segments of at most `segment_tokens`.
//
// It is a counting sort in one block, with a thread for each expert. The order within a run may differ from call to
// call; the products do not, because a token's sums never depend on its neighbours.

template <int MAX_EXPERTS>
struct Group {
  static constexpr int THREADS = MAX_EXPERTS, WAVES = THREADS / WAVE;
  struct Shared {
    u32 cursors[MAX_EXPERTS];
    u32 wave_totals[2][WAVES];
  };

  static DEV void run(const GroupArgs& args, Shared& shared) {
    const u32 expert = thread_index();
    shared.cursors[expert] = 0;
    sync_block();
    for_each_route(args, [&](u32, u32 id) { atomic_add(shared.cursors + id, 1); });
    sync_block();

    const u32 count = shared.cursors[expert], pieces = ceil_div(count, args.segment_tokens);
    const u32 first = sum_before(count, shared.wave_totals[0]), first_piece = sum_before(pieces, shared.wave_totals[1]);
    shared.cursors[expert] = first;
    Segments& segments = *(Segments*)args.segments;
    if (expert == THREADS - 1) segments.count = first_piece + pieces;
    for (u32 i = 0, done = 0; i < pieces; i++, done += args.segment_tokens) {
      segments.at(first_piece + i) = {expert, first + done, min(args.segment_tokens, count - done)};
    }
    sync_block();

    for_each_route(args, [&](u32 route, u32 id) {
      ((Route*)args.routes)[atomic_add(shared.cursors + id, 1)] = {route / args.fan_out, route};
    });
  }

  // Visits the routes whose expert exists. A thread loads several ids before it uses one.
  template <class Visit>
  static DEV void for_each_route(const GroupArgs& args, Visit visit) {
    constexpr int AHEAD = 4;
    for (u32 first = thread_index(); first < args.m; first += AHEAD * THREADS) {
      u32 ids[AHEAD];
    UNROLL for (int i = 0; i < AHEAD; i++) ids[i] = expert_of(args, min<u32>(first + i * THREADS, args.m - 1));
      UNROLL for (int i = 0; i < AHEAD; i++) {
        if (first + i * THREADS < args.m && is_known(args, ids[i])) visit(first + i * THREADS, ids[i]);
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
