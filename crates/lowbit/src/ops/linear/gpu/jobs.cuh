// The two kinds of job that a main loop can be given. A job is a block of the output: `tokens` tokens from `token` on,
// by `tiles` of the weight's tiles from `tile` on. They are at most TOKENS and TILES.

// Every token meets the one weight.
template <int TOKENS, int TILES>
struct Unrouted {
  static constexpr bool ROUTED = false;
  u32 token, tokens, tile, tiles;

  static DEV u32 count(const LinearArgs& args) {
    return ceil_div<u32>(args.m, TOKENS) * ceil_div<u32>(args.row_tiles, TILES);
  }
  // Jobs go through all rows for a band of tokens at a time, which keeps that band's activations in the L2 cache.
  static DEV Unrouted at(const LinearArgs& args, u32 index) {
    constexpr u32 BAND = 2048 / TOKENS;
    const u32 band_jobs = BAND * ceil_div<u32>(args.row_tiles, TILES), first = index / band_jobs * BAND;
    const u32 height = min(BAND, ceil_div<u32>(args.m, TOKENS) - first), i = index % band_jobs;
    const u32 token = (first + i % height) * TOKENS, tile = i / height * TILES;
    return {token, min<u32>(TOKENS, args.m - token), tile, min<u32>(TILES, args.row_tiles - tile)};
  }

  // The row of x of the job's i-th token.
  DEV u32 input(const LinearArgs&, int i) const { return token + i; }
  // The way out for the job's t-th tile.
  template <class Y>
  DEV Writer<Y> writer(const LinearArgs& args, int t) const {
    return {args, tile + t, token};
  }
};

// Each token meets its experts. With TOKENS = 1 a job is one route; otherwise it is a segment that `Group` made, and
// `token` counts the sorted routes. The previous kernel writes the ids, so it must be awaited before a job is asked
// for.
template <int TOKENS, int TILES>
struct Routed {
  static constexpr bool ROUTED = true;
  u32 token, tokens, tile, tiles;
  u32 own_tile;  // `tile`, counted within its expert

  static DEV u32 count(const LinearArgs& args) {
    return (TOKENS == 1 ? args.m : ((const Segments*)args.segments)->count) * ceil_div<u32>(args.row_tiles, TILES);
  }
  static DEV Routed at(const LinearArgs& args, u32 index) {
    const u32 across = ceil_div<u32>(args.row_tiles, TILES), own_tile = index % across * TILES;
    const auto [expert, first, tokens] = segment(args, index / across);
    return {first, tokens, expert * args.row_tiles + own_tile, min<u32>(TILES, args.row_tiles - own_tile), own_tile};
  }
  static DEV Segment segment(const LinearArgs& args, u32 index) {
    if (TOKENS > 1) return ((const Segments*)args.segments)->at(index);
    const u32 expert = expert_of(args, index);
    return {expert, index, is_known(args, expert)};
  }
  static DEV Route route(const LinearArgs& args, u32 place) {
    return TOKENS == 1 ? Route{place / args.fan_out, place} : ((const Route*)args.routes)[place];
  }

  // Stores a lane's sums for one tile in their routes' rows. A gated tile is 8 rows of gate over the same 8 of up.
  template <class Y>
  struct Scatter {
    u32 tile, tokens;
    u32 outputs[(TOKENS + WAVE - 1) / WAVE];  // a wave shares the routes, so that no store waits for a load

    DEV Scatter(const LinearArgs& args, const Routed& job, int t) : tile(job.own_tile + t), tokens(job.tokens) {
      UNROLL for (int i = 0; i < TOKENS; i += WAVE) {
        outputs[i / WAVE] = route(args, job.token + min<u32>(i + lane_index(), tokens - 1)).output;
      }
    }
    template <class Values>
    DEV void store(const LinearArgs& args, const Values& values, u32 first) const {
      if (first >= tokens) return;
      Sums sums;
      UNROLL for (int i = 0; i < Matrix::SUMS; i++) sums[i] = values[i] * args.inverse_gain;
      if (args.gated) {
        Sums ups;
        UNROLL for (int i = 0; i < Matrix::SUMS; i++) ups[i] = Matrix::sum_below(sums, i);
        UNROLL for (int i = 0; i < Matrix::SUMS; i++) sums[i] = times_sigmoid(sums[i], sums[i]) * ups[i];
      }
      UNROLL for (int i = 0; i < Matrix::SUMS; i++) {
        const u32 line = Matrix::a_place(Matrix::sum_part(i)).line, token = first + Matrix::sum_column(i);
        const u32 height = args.gated ? 8 : 16, row = height * tile + line;
        const u32 output = shuffle(outputs[first / WAVE], token % WAVE);
        Y* place = (Y*)args.y + output * args.y_strides[0] + row * args.y_strides[1];
        if (token < tokens && line < height && row < args.n) *place = from_f32<Y>(sums[i]);
      }
    }
  };

  DEV u32 input(const LinearArgs& args, int i) const { return route(args, token + i).input; }
  template <class Y>
  DEV Scatter<Y> writer(const LinearArgs& args, int t) const {
    return {args, *this, t};
  }
};
