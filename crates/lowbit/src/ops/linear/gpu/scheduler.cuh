// The kinds of job that a main loop can be given. A job is a block of the output: `tokens` rows of x from `token`
// on, by `tiles` of the weight's tiles from `tile` on. They are at most TOKENS and TILES.

#pragma once

#include "arithmetic.cuh"
#include "epilogue.cuh"
#include "routes.cuh"

struct Run {
  u32 first, length;
};

// One of `parts` even shares of a matrix's tiles.
DEV Run even_share(const LinearArgs& args, u32 part, u32 parts) {
  const u32 each = args.row_tiles / parts, extra = args.row_tiles % parts;
  return {part * each + min(part, extra), each + (part < extra)};
}

// Chiplets take blocks in turn. This gives each a run of the jobs, since neighbours share their weights and tokens.
DEV u32 job_of_block() {
  if constexpr (CHIPLETS == 1) return block_index();
  const u32 chiplet = block_index() % CHIPLETS;
  return chiplet * (block_count() / CHIPLETS) + min(chiplet, block_count() % CHIPLETS) + block_index() / CHIPLETS;
}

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
  // The same when the tiles are dealt evenly to `jobs`, each with all the tokens.
  static DEV Unrouted dealt(const LinearArgs& args, u32 index, u32 jobs) {
    const Run tiles = even_share(args, index, jobs);
    return {0, args.m, tiles.first, tiles.length};
  }

  // The way out for the job's t-th tile.
  template <class Y>
  DEV Writer<Y, TOKENS> writer(const LinearArgs& args, int t) const {
    return {args, tile + t, token};
  }
};

// The jobs of one of several products that share a launch.
template <int TOKENS, int TILES>
struct Part : Unrouted<TOKENS, TILES> {
  using Alone = Unrouted<TOKENS, TILES>;

  static DEV Part at(const LinearArgs& args, u32 index) { return {Alone::at(args, index - args.first_job)}; }
  static DEV Part dealt(const LinearArgs& args, u32 index, u32) {
    return {Alone::dealt(args, index - args.first_job, args.jobs)};
  }
};

// Every token meets the one weight, an up projection whose gate's outputs are in y.
template <int TOKENS, int TILES>
struct TimesGate : Unrouted<TOKENS, TILES> {
  using Plain = Unrouted<TOKENS, TILES>;

  static DEV TimesGate at(const LinearArgs& args, u32 index) { return {Plain::at(args, index)}; }
  static DEV TimesGate dealt(const LinearArgs& args, u32 index, u32 jobs) { return {Plain::dealt(args, index, jobs)}; }

  template <class Y>
  DEV Writer<Y, TOKENS, true> writer(const LinearArgs& args, int t) const {
    return {args, this->tile + t, this->token};
  }
};

// A gated tile is 8 rows of gate over the same 8 of up. This leaves its outputs in the first 8; the wave takes part.
DEV void apply_gates(Accumulator& sums) {
  Accumulator ups;
  UNROLL for (int i = 0; i < Matrix::SUMS; i++) ups[i] = Matrix::sum_below(sums, i);
  UNROLL for (int i = 0; i < Matrix::SUMS; i++) sums[i] = times_sigmoid(sums[i], sums[i]) * ups[i];
}

// Every token meets the one weight, whose tiles are gated.
template <int TOKENS, int TILES>
struct Gated : Unrouted<TOKENS, TILES> {
  using Plain = Unrouted<TOKENS, TILES>;

  static DEV Gated at(const LinearArgs& args, u32 index) { return {Plain::at(args, index)}; }
  static DEV Gated dealt(const LinearArgs& args, u32 index, u32 jobs) { return {Plain::dealt(args, index, jobs)}; }

  template <class Y>
  struct Join {
    u32 tile, base;

    template <class Values>
    DEV void store(const LinearArgs& args, const Values& values, u32 first) const {
      Accumulator sums;
      UNROLL for (int i = 0; i < Matrix::SUMS; i++) sums[i] = values[i] * args.inverse_gain;
      apply_gates(sums);
      UNROLL for (int i = 0; i < Matrix::SUMS; i++) {
        const u32 line = Matrix::a_place(Matrix::sum_part(i)).line, token = base + first + Matrix::sum_column(i);
        Y* place = (Y*)args.y + token * args.y_strides[0] + (8 * tile + line) * args.y_strides[1];
        if (is_in_job<TOKENS>(i) && token < args.m && line < 8 && tile < args.row_tiles) *place = from_f32<Y>(sums[i]);
      }
    }
  };

  template <class Y>
  DEV Join<Y> writer(const LinearArgs&, int t) const {
    return {this->tile + t, this->token};
  }
};

// Each token meets its experts. With TOKENS = 1 a job is one route, and has no tokens if its expert does not exist.
// Otherwise it is a segment, and x is the copy that `Group` sorted.
//
// The previous kernel decides the jobs, so asking for one awaits it, after any arithmetic that can be done before.
template <int TOKENS, int TILES>
struct Routed {
  static constexpr bool ROUTED = true;
  u32 token, tokens, tile, tiles;
  u32 own_tile;  // `tile`, counted within its expert
  u32 route;     // with TOKENS = 1

  static DEV u32 count(const LinearArgs& args) {
    return (TOKENS == 1 ? args.m : segments(args).count) * ceil_div<u32>(args.row_tiles, TILES);
  }
  static DEV Routed at(const LinearArgs& args, u32 index) {
    const u32 across = ceil_div<u32>(args.row_tiles, TILES), first = index % across * TILES;
    return of(args, index / across, {first, min<u32>(TILES, args.row_tiles - first)});
  }
  static DEV Routed dealt(const LinearArgs& args, u32 index, u32 jobs) {
    const u32 across = jobs / args.m;
    return of(args, index / across, even_share(args, index % across, across));
  }
  static DEV Routed of(const LinearArgs& args, u32 index, Run tiles) {
    Segment segment;
    if constexpr (TOKENS == 1) {
      const u32 *id = id_of(args, index), row = index / args.fan_out;
      await_previous_kernel();
      const u32 expert = *id;
      segment = {expert, row, is_known(args, expert)};
    } else {
      segment = segments(args).at(index);
    }
    return {segment.first, segment.tokens, segment.expert * args.row_tiles + tiles.first,
            tiles.length,  tiles.first,    index};
  }
  static DEV const Segments& segments(const LinearArgs& args) {
    await_previous_kernel();
    return *(const Segments*)args.segments;
  }

  // Stores a lane's sums for one tile in their routes' rows.
  template <class Y>
  struct Scatter {
    u32 tokens;
    Y* places[Matrix::A_PARTS];               // in the first route's row; null for a row past the end
    u32 outputs[(TOKENS + WAVE - 1) / WAVE];  // a wave shares the routes, so that no store waits for a load

    DEV Scatter(const LinearArgs& args, const Routed& job, int t) : tokens(job.tokens) {
      UNROLL for (int i = 0; i < TOKENS; i += WAVE) {
        const u32 place = job.token + min<u32>(i + lane_index(), tokens - 1);
        // Ids that change while they are sorted can leave an entry unwritten.
        outputs[i / WAVE] = TOKENS == 1 ? job.route : min(((const u32*)args.routes)[place], args.m - 1);
      }
      const u32 height = args.gated ? 8 : 16;
      UNROLL for (int p = 0; p < Matrix::A_PARTS; p++) {
        const u32 line = Matrix::a_place(p).line, row = height * (job.own_tile + t) + line;
        places[p] = line < height && row < args.n ? (Y*)args.y + row * args.y_strides[1] : nullptr;
      }
    }
    template <class Values>
    DEV void store(const LinearArgs& args, const Values& values, u32 first) const {
      if (first >= tokens) return;
      Accumulator sums;
      UNROLL for (int i = 0; i < Matrix::SUMS; i++) sums[i] = values[i] * args.inverse_gain;
      if (args.gated) apply_gates(sums);
      UNROLL for (int i = 0; i < Matrix::SUMS; i++) {
        const u32 token = first + Matrix::sum_column(i), p = Matrix::sum_part(i);
        const u32 output = TOKENS == 1 ? outputs[0] : shuffle(outputs[first / WAVE], token % WAVE);
        if (token < tokens && places[p]) places[p][output * args.y_strides[0]] = from_f32<Y>(sums[i]);
      }
    }
  };

  template <class Y>
  DEV Scatter<Y> writer(const LinearArgs& args, int t) const {
    return {args, *this, t};
  }
};
