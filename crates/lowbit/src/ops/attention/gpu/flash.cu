// Attention on matrix cores, in the 16-bit type T, for heads of up to D channels. The keys are of the type K and the
// values of V; each is T, or an encoded type that becomes T on its way to shared memory.
//
// A block passes tiles of 16 * WAVES keys through shared memory. The next tile of K loads while this tile of V is
// used, and the other way round. A wave holds 16 rows, whose scores become the next product's operand without leaving
// its registers. With many rows, each wave has its own and takes the whole tile. With FEW_ROWS, as in decoding, the
// waves have the same rows and take 16 keys each. ADJUSTED adds the code for a soft cap and a mask.

template <class T, class K, class V, int D, int WAVES, bool FEW_ROWS, bool ADJUSTED>
struct FlashAttention {
  static constexpr int THREADS = WAVES * WAVE, KEYS = 16 * WAVES;
  static constexpr int ROWS = FEW_ROWS ? 16 : 16 * WAVES, WAVE_KEYS = FEW_ROWS ? 16 : KEYS;
  static constexpr int COLUMNS = Matrix::COLUMNS, PARTS = Matrix::A_PARTS, SUMS = Matrix::SUMS;
  // The padding of a line spreads eight of them over all banks.
  static constexpr int LINE = 2 * D + 16, LINE_CHUNKS = D / CHUNK, LINES_A_PASS = THREADS / LINE_CHUNKS;
  // The channels of the results that pass through shared memory at a time.
  static constexpr int SLAB = 64;
  // Beside the sums of a larger head, the queries do not fit in registers.
  static constexpr bool HOLDS_QUERIES = D <= 128;

  using Words = Vec<u32, CHUNK / 2>;
  using Tile = u8[KEYS][LINE];
  using Scores = f32[WAVE_KEYS / COLUMNS][SUMS];

  struct Shared {
    alignas(16) u8 q[ROWS][LINE];
    union {
      struct {
        alignas(16) Tile k;
        Tile v;
      } tiles;
      struct {
        alignas(16) f32 sums[16 * WAVES][SLAB + 4];
        f32 peaks[16 * WAVES], totals[16 * WAVES];
      } results;
    };
    bool spoiled[KEYS];
  };

  // A lane's share of its wave's rows. A total covers only this lane's columns of the scores.
  struct Rows {
    f32 sums[D / COLUMNS][SUMS], peaks[PARTS], totals[PARTS];
    Span spans[PARTS];
  };

  // The chunk of a line that this thread moves, and the first such line.
  static DEV int own_channel() { return thread_index() % LINE_CHUNKS * CHUNK; }
  static DEV int own_line() { return thread_index() / LINE_CHUNKS; }

  // Starts one batch of copies. Keys that do not exist, and channels past the head's, become zeros.
  template <class Stored>
  static DEV void fetch(Tile& tile, const Job& job, const Strided& from, i32 first) {
    if (first < job.end) {
      if (SAME<Stored, T> && !job.args.table) {
        fetch_run(tile, job, from, first);
      } else {
        gather<Stored>(tile, job, from, first);
      }
    }
    commit_copies();
  }

  static DEV void fetch_run(Tile& tile, const Job& job, const Strided& from, i32 first) {
    const u8* head = Row(from, job.sequence, job.kv_head).start;
    const u8* source = head + (first + own_line()) * from.strides[2] + 2 * own_channel();
    const i32 lines = own_channel() < job.args.d ? job.end - first - own_line() : 0;
    UNROLL for (int line = 0; line < KEYS; line += LINES_A_PASS, source += LINES_A_PASS * from.strides[2]) {
      copy_async(&tile[own_line() + line][2 * own_channel()], line < lines ? source : head, line < lines);
    }
  }

  // Finds each key's page. The loads of BATCH lines are in flight together.
  template <class Stored>
  static DEV void gather(Tile& tile, const Job& job, const Strided& from, i32 first) {
    constexpr int BATCH = min(KEYS / LINES_A_PASS, FEW_ROWS && D <= 128 ? 8 : 2);
    const bool inside = own_channel() < job.args.d;
    const u32 column = inside ? own_channel() : 0;
    ROLLED for (int line = own_line(); line < KEYS; line += BATCH * LINES_A_PASS) {
      const auto key = [&](int i) { return first + line + i * LINES_A_PASS; };
      const auto place = [&](int i) { return &tile[line + i * LINES_A_PASS][2 * own_channel()]; };
      u32 pages[BATCH];
      UNROLL for (int i = 0; i < BATCH; i++) pages[i] = job.page_of(key(i));
      const auto row = [&](int i) { return job.cache_row(from, pages[i], key(i)).template of<Stored>(); };
      const auto valid = [&](int i) { return inside && job.exists(pages[i], key(i)); };
      if constexpr (SAME<Stored, T>) {
        UNROLL for (int i = 0; i < BATCH; i++) copy_async(place(i), row(i).start + 2 * column, valid(i));
      } else {
        Fetched fetched[BATCH];
        UNROLL for (int i = 0; i < BATCH; i++) fetched[i] = row(i).fetch(column);
        UNROLL for (int i = 0; i < BATCH; i++) {
          *(Words*)place(i) = valid(i) ? pack_chunk<T>(row(i).widen(fetched[i])) : Words{};
        }
      }
    }
  }

  // Turns scores into weights relative to the rows' new peaks, and brings what came before to those peaks.
  static DEV void soften(Scores& scores, Rows& rows) {
    f32 peaks[PARTS], shrink[PARTS];
    UNROLL for (int p = 0; p < PARTS; p++) peaks[p] = rows.peaks[p];
    UNROLL for (auto& tile : scores) {
      UNROLL for (int i = 0; i < SUMS; i++) peaks[Matrix::sum_part(i)] = max(peaks[Matrix::sum_part(i)], tile[i]);
    }
    UNROLL for (int p = 0; p < PARTS; p++) {
      const f32 peak = across_row(peaks, p, [](f32 a, f32 b) { return max(a, b); });
      shrink[p] = exp2(rows.peaks[p] - peak);
      rows.peaks[p] = peak;
      rows.totals[p] *= shrink[p];
    }
    UNROLL for (auto& tile : scores) {
      UNROLL for (int i = 0; i < SUMS; i++) {
        tile[i] = exp2(tile[i] - rows.peaks[Matrix::sum_part(i)]);
        rows.totals[Matrix::sum_part(i)] += tile[i];
      }
    }
    UNROLL for (auto& tile : rows.sums) {
      UNROLL for (int i = 0; i < SUMS; i++) tile[i] *= shrink[Matrix::sum_part(i)];
    }
  }

  // A weight of zero would not keep a NaN or an infinity in V from the rows that its key is hidden from. So where a
  // tile is partly hidden, such values are cleared and their keys marked, by the threads that copied them.
  static DEV void clear_spoiled(Shared& shared) {
    for (int line = own_line(); line < KEYS; line += LINES_A_PASS) {
      Words& chunk = *(Words*)&shared.tiles.v[line][2 * own_channel()];
      const bool own = is_spoiled<T>(Words(chunk)), any = wave_max<LINE_CHUNKS, u32>(own);
      if (own) chunk = Words{};
      if (own_channel() == 0) shared.spoiled[line] = any;
    }
  }

  static DEV void add_values(Rows& rows, const Scores& weights, const u8* values) {
    UNROLL for (int step = 0; step < WAVE_KEYS / 16; step++) {
      Matrix::A a;
      pack_a<T>(a, [&](int t, int i) { return weights[step * STEP_TILES + t][i]; });
      UNROLL for (int slice = 0; slice < D / 16; slice++) {
        multiply_transposed<T>(rows.sums + slice * STEP_TILES, a, values + 16 * step * LINE + 32 * slice, LINE);
      }
    }
  }

  // The results pass through shared memory, to join waves that have the same rows and to leave in whole chunks.
  static DEV void finish(const Job& job, const Rows& rows, int wave, Shared& shared) {
    auto& results = shared.results;
    UNROLL for (int p = 0; p < PARTS; p++) {
      const Place place = Matrix::a_place(p);
      const f32 total = across_row(rows.totals, p, [](f32 a, f32 b) { return a + b; });
      if (place.quarter != 0) continue;
      results.peaks[16 * wave + place.line] = rows.peaks[p];
      results.totals[16 * wave + place.line] = total;
    }
    UNROLL for (int slab = 0; slab < D; slab += SLAB) {
      UNROLL for (int column = 0; column < SLAB; column += COLUMNS) {
        UNROLL for (int i = 0; i < SUMS; i++) {
          results.sums[16 * wave + sum_row(i)][column + Matrix::sum_column(i)] =
              rows.sums[(slab + column) / COLUMNS][i];
        }
      }
      sync_block();
      ROLLED for (int index = thread_index(); index < ROWS * SLAB / CHUNK; index += THREADS) {
        const int row = index / (SLAB / CHUNK), column = index % (SLAB / CHUNK) * CHUNK;
        const auto partial_of = [&](int line) {
          return Partial{*(const Chunk*)&results.sums[line][column], results.peaks[line], results.totals[line]};
        };
        Partial partial = partial_of(row);
        UNROLL for (int other = ROWS; other < 16 * WAVES; other += ROWS) partial.absorb(partial_of(other + row));
        job.finish(row, slab + column, partial, job.args.splits == 1);
      }
      sync_block();
    }
  }

  static DEV void run(const AttentionArgs& args, Shared& shared) {
    Job job{args};
    if (!job.take(ROWS, args.splits, KEYS)) return;
    fetch<K>(shared.tiles.k, job, args.k, job.begin);
    fetch<V>(shared.tiles.v, job, args.v, job.begin);
    job.report_bad_pages(THREADS);
    for (int row = own_line(); row < ROWS; row += LINES_A_PASS) {
      *(Words*)&shared.q[row][2 * own_channel()] = pack_chunk<T>(job.row_of(args.q, row).load(own_channel(), args.d));
    }
    sync_block();

    const int wave = wave_index(), wave_row = FEW_ROWS ? 0 : 16 * wave, wave_key = FEW_ROWS ? 16 * wave : 0;
    const Span common = {job.span(ROWS - 1).begin, job.span(0).end};
    const auto row_of_part = [&](int p) { return wave_row + Matrix::a_place(p).line; };
    Rows rows = {};
    UNROLL for (int p = 0; p < PARTS; p++) {
      rows.peaks[p] = LOWEST;
      rows.spans[p] = job.span(row_of_part(p));
    }
    Matrix::A q[D / 16];
    if constexpr (HOLDS_QUERIES) {
      UNROLL for (int step = 0; step < D / 16; step++) load_a(q[step], shared.q[wave_row], LINE, step);
    }

    for (i32 first = job.begin; first < job.end; first += KEYS) {
      Scores scores = {};
      // Visits each of this lane's scores, with its row's part, its key in the tile, and its bit in a word.
      const auto for_scores = [&](auto visit) {
        UNROLL for (int t = 0; t < WAVE_KEYS / COLUMNS; t++) {
          UNROLL for (int i = 0; i < SUMS; i++) {
            const int p = Matrix::sum_part(i), key = wave_key + t * COLUMNS + Matrix::sum_column(i);
            visit(scores[t][i], p, key, 1u << (t * SUMS + i));
          }
        }
      };

      await_copies<1>();
      sync_block();
      UNROLL for (int step = 0; step < D / 16; step += 2) {
        if constexpr (!HOLDS_QUERIES) {
          UNROLL for (int s = step; s < step + 2; s++) load_a(q[s], shared.q[wave_row], LINE, s);
        }
        UNROLL for (int t = 0; t < WAVE_KEYS / COLUMNS; t++) {
          Matrix::B b[2];
          Matrix::load_b(b, &shared.tiles.k[wave_key + t * COLUMNS + Matrix::load_column()][32 * step]);
          UNROLL for (int s = 0; s < 2; s++) Matrix::multiply<T>(scores[t], q[step + s], b[s]);
        }
      }
      sync_block();
      fetch<K>(shared.tiles.k, job, args.k, first + KEYS);

      u32 hidden = 0;
      if (ADJUSTED || !common.covers(first, first + KEYS)) {
        for_scores([&](f32& score, int p, int key, u32 bit) {
          if (!rows.spans[p].holds(first + key)) {
            score = -INFINITE;
          } else {
            score =
                ADJUSTED ? job.adjusted(score, job.row_of(args.mask, row_of_part(p)), first + key) : score * args.scale;
          }
          hidden |= score == -INFINITE ? bit : 0;
        });
      } else {
        for_scores([&](f32& score, int, int, u32) { score *= args.scale; });
      }
      soften(scores, rows);

      await_copies<1>();
      const bool partly_hidden = (ADJUSTED && args.mask.data) || !common.covers(first, min(first + KEYS, job.end));
      if (partly_hidden) clear_spoiled(shared);
      sync_block();
      if (partly_hidden) {
        for_scores([&](f32&, int p, int key, u32 bit) {
          if (!(hidden & bit) & shared.spoiled[key]) rows.totals[p] = NOT_A_NUMBER;
        });
      }
      add_values(rows, scores, shared.tiles.v[wave_key]);
      sync_block();
      fetch<V>(shared.tiles.v, job, args.v, first + KEYS);
    }
    finish(job, rows, wave, shared);
  }
};
