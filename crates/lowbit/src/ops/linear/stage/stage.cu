// Scales, turns and rounds activations of the type X, and writes them as a main loop takes them: as floats, or with To
// i8 or e4m3 as chunks of codes with their scales and sums. Each part of a merged product gets a copy of its own.
//
// A team of 32 lanes takes one group of TOKENS tokens, and has the group's table in its registers before the previous
// kernel ends. BY_TOKEN a scale needs the whole row: a block then takes all the groups, once for their peak and once
// more to write them.

template <class X, class To, int TOKENS, bool BY_TOKEN>
struct Stage {
  static constexpr int THREADS = BY_TOKEN ? 256 : 128, TEAMS = THREADS / GROUP_LANES;
  static constexpr bool AWAITS_ITSELF = true;
  using Values = f32[TOKENS][4];
  struct Shared {
    u32 peaks[BY_TOKEN ? TOKENS : 1][TEAMS];
  };

  static DEV void run(const StageArgs& args, Shared& shared) {
    start_next_kernel();
    const u32 part = block_index() / args.part_blocks, block = block_index() % args.part_blocks;
    const u32 team = thread_index() / GROUP_LANES, groups = ceil_div<u32>(args.k, GROUP);
    const void* tables = part == 0 ? args.tables[0] : part == 1 ? args.tables[1] : args.tables[2];
    const u32 stages = part == 0 ? args.stages[0] : part == 1 ? args.stages[1] : args.stages[2];
    u8* out = (u8*)args.out + (u64)part * args.m * args.out_stride;
    Turns turns;
    Values values;
    u32 peaks[TOKENS] = {};
    const auto turn = [&](u32 token, u32 group) {
      turns.load(tables, stages, min(group, groups - 1));
      await_previous_kernel();
      UNROLL for (int t = 0; t < TOKENS; t++) load(values[t], args, token + t, column_of(group));
      turns.apply(values);
    };
    const auto raise_peaks = [&] {
      UNROLL for (int i = 0; i < 4 * TOKENS; i++) {
        peaks[i / 4] = max(peaks[i / 4], bit_cast<u32>(abs(values[i / 4][i % 4])));
      }
    };

    if constexpr (BY_TOKEN) {
      const u32 token = block * TOKENS;
      ROLLED for (u32 first = 0; first < groups; first += TEAMS) turn(token, first + team), raise_peaks();
      UNROLL for (int t = 0; t < TOKENS; t++) {
        const u32 peak = wave_max<GROUP_LANES>(peaks[t]);
        if (thread_index() % GROUP_LANES == 0) shared.peaks[t][team] = peak;
      }
      sync_block();
      UNROLL for (int t = 0; t < TOKENS; t++) peaks[t] = wave_max<TEAMS>(shared.peaks[t][thread_index() % TEAMS]);
      ROLLED for (u32 first = 0; first < groups; first += TEAMS) {
        turn(token, first + team);
        UNROLL for (int t = 0; t < TOKENS; t++) {
          UNROLL for (f32& value : values[t]) value = to_f32(from_f32<bf16>(value));
          store(values[t], peaks[t], args, out, token + t, column_of(first + team));
        }
      }
    } else {
      // Neighbouring teams share a group while there are tokens, and so its table in the cache.
      const u32 batches = ceil_div<u32>(args.m, TOKENS), job = block * TEAMS + team;
      const u32 token = job % batches * TOKENS, group = job / batches;
      turn(token, group);
      raise_peaks();
      UNROLL for (int t = 0; t < TOKENS; t++) {
        if (args.grid.span > 0) peaks[t] = wave_max<8>(peaks[t]);
        if (args.grid.span == GROUP) peaks[t] = max(peaks[t], shuffle_xor(peaks[t], 8));
        if (args.grid.span == GROUP) peaks[t] = max(peaks[t], shuffle_xor(peaks[t], 16));
        store(values[t], peaks[t], args, out, token + t, column_of(group));
      }
    }
  }

  static DEV u32 column_of(u32 group) { return group * GROUP + thread_index() % GROUP_LANES * 4; }

  // What is outside x is zero.
  static DEV void load(f32 (&values)[4], const StageArgs& args, u32 token, u32 column) {
    UNROLL for (f32& value : values) value = 0;
    if (token >= args.m || column >= args.k) return;
    const X* first = (const X*)args.x + token * args.strides[0] + column * args.strides[1];
    if (args.aligned) {
      const Vec<X, 4> loaded = *(const Vec<X, 4>*)first;
      UNROLL for (int i = 0; i < 4; i++) values[i] = to_f32(loaded[i]);
    } else {
      UNROLL for (int i = 0; i < 4; i++) values[i] = to_f32(first[i * args.strides[1]]);
    }
  }

  static DEV void store(f32 (&values)[4], u32 peak, const StageArgs& args, u8* out, u32 token, u32 column) {
    u8* row = out + token * args.out_stride;
    if constexpr (SAME<To, i8> || SAME<To, e4m3>) {
      const bool is_inside = token < args.m && column / 64 < ceil_div(args.k, 64u);
      store_codes(values, scaling_of(args.grid, peak), args.grid, is_inside ? (Int8Chunk*)row + column / 64 : nullptr);
    } else {
      if (args.grid.largest > 0) {
        const Scaling scaling = scaling_of(args.grid, peak);
        UNROLL for (f32& value : values) value = nearest(args.grid, value, scaling).value * scaling.scale;
      }
      if (token >= args.m || column >= args.k) return;
      if constexpr (SAME<To, f32>) {
        ((Four*)row)[column / 4] = {values[0], values[1], values[2], values[3]};
      } else {
        ((Quad*)row)[column / 4] = {pack2<To>(values[0], values[1]), pack2<To>(values[2], values[3])};
      }
    }
  }

  // The whole wave takes part.
  static DEV void store_codes(const f32 (&values)[4], Scaling scaling, const Grid& grid, Int8Chunk* chunk) {
    u32 codes = 0;
    f32 sum = 0;
    UNROLL for (int i = 0; i < 4; i++) {
      const auto [value, magnitude, negative] = nearest(grid, values[i], scaling);
      // Zero has no sign, since FNUZ would read that as a NaN.
      const u32 code = SAME<To, i8> ? (negative ? -magnitude : magnitude) : magnitude | (magnitude ? negative << 7 : 0);
      codes |= (code & 0xFF) << 8 * i;
      sum += value;
    }
    const int lane = lane_index(), source = lane / 4 * 4 + lane % 4 / 2;
    const u32 word = permute_bytes(shuffle(codes, source), shuffle(codes, source + 2), lane % 2 ? 0x7362 : 0x5140);
    const f32 own = wave_sum<4>(sum), other = shuffle_xor(own, 4), scale = scaling.scale;
    if (!chunk) return;
    chunk->codes[lane % 16] = word;
    const f32 unit = SAME<To, i8> ? 1 : E4M3_UNIT;
    if (lane % 8 == 0) chunk->spans[lane / 8 % 2] = {scale * unit, scale * (own + other), {scale * own, scale * other}};
  }
};
