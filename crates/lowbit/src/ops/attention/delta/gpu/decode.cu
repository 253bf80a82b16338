// The decode step: one token of each sequence, in f32. T is the type of q, k, v and the output, and all rows are
// aligned.
//
// With many sequences it is bound by reading and writing the state once, and with few by its latency. So every load is
// issued at once, LANES threads share a row without shared memory, and all their sums go through one round of shuffles.

#include "head.cuh"

template <class T, int ROWS>
struct DeltaDecode {
  static constexpr int THREADS = 128, LANES = 16, HELD = ROWS * LANES / THREADS, PIECES = DK / 4 / LANES;
  static constexpr bool AWAITS_ITSELF = true;
  struct Shared {};

  template <class Of>
  using Pieces = Vec<Of, 4>[PIECES];
  using State = Pieces<f32>[HELD];

  static DEV u32 row(int held) { return thread_index() / LANES + held * (THREADS / LANES); }
  static DEV u32 column(int piece) { return 4 * (thread_index() % LANES + piece * LANES); }

  template <class Of>
  static DEV void load(Pieces<Of>& to, const Row& from, u32 columns) {
    UNROLL for (int p = 0; p < PIECES; p++) {
      to[p] = {};
      if (column(p) < columns) to[p] = *(const Vec<Of, 4>*)((const Of*)from.start + column(p));
    }
  }

  static DEV void load_state(State& state, const HeadRows<ROWS>& own, u32 slot) {
    UNROLL for (int h = 0; h < HELD; h++) {
      const bool exists = slot < own.args.batch.slots.limit && own.has(row(h));
      load<f32>(state[h], Row(own.args.state, slot, own.head, own.first_row + row(h)), exists ? own.args.dk : 0);
    }
  }

  static DEV void prefetch_state(const HeadRows<ROWS>& own, u32 slot) {
    constexpr int LINE = 128 / sizeof(f32);
    const u32 row = thread_index() / (DK / LINE), column = thread_index() % (DK / LINE) * LINE;
    if (slot < own.args.batch.slots.limit && row < ROWS && own.has(row) && column < own.args.dk) {
      prefetch((const f32*)Row(own.args.state, slot, own.head, own.first_row + row).start + column);
    }
  }

  template <class A, class B>
  static DEV f32 dot(const Pieces<A>& a, const Pieces<B>& b) {
    f32 sum = 0;
    UNROLL for (int i = 0; i < 4 * PIECES; i++) sum = fma(to_f32(a[i / 4][i % 4]), to_f32(b[i / 4][i % 4]), sum);
    return wave_sum<LANES>(sum);
  }

  static DEV void run(const DeltaArgs& args, Shared&) {
    HeadRows<ROWS> own(args);
    const u32 token = own.sequence.index, likely_slot = guess_slot(args.batch, token);
    prefetch_state(own, likely_slot);
    start_next_kernel();
    await_previous_kernel();

    Pieces<T> q, k;
    State state;
    T values[HELD];
    load<T>(q, Row(args.q, token, own.key_head), args.dk);
    load<T>(k, Row(args.k, token, own.key_head), args.dk);
    const Gates gates(args, token, own.head);
    load_state(state, own, likely_slot);
    UNROLL for (int h = 0; h < HELD; h++) {
      values[h] = ((const T*)Row(args.v, token, own.head).start)[min(own.first_row + row(h), args.dv - 1)];
    }
    if (!own.begin(THREADS)) return;
    if (own.sequence.slot != likely_slot) load_state(state, own, own.sequence.slot);

    f32 recalled[HELD], results[HELD];
    UNROLL for (int h = 0; h < HELD; h++) recalled[h] = dot<f32, T>(state[h], k), results[h] = dot<f32, T>(state[h], q);
    const f32 key_squares = dot<T, T>(k, k), query_squares = dot<T, T>(q, q), overlap = dot<T, T>(q, k);
    const f32 decay = decay_of(gates.log_decay(args)), beta = gates.beta(args);
    const f32 key_factor = norm_factor(args, key_squares), query_factor = args.scale * norm_factor(args, query_squares);

    UNROLL for (int h = 0; h < HELD; h++) {
      const f32 update = key_factor * beta * (to_f32(values[h]) - decay * key_factor * recalled[h]);
      const u32 columns = own.has(row(h)) ? args.dk : 0;
      f32* stored = (f32*)own.state(row(h)).start;
      UNROLL for (int p = 0; p < PIECES; p++) {
        UNROLL for (int e = 0; e < 4; e++) state[h][p][e] = fma(update, to_f32(k[p][e]), decay * state[h][p][e]);
        if (column(p) < columns) *(Vec<f32, 4>*)(stored + column(p)) = state[h][p];
      }
      const T result = from_f32<T>(query_factor * fma(update, overlap, decay * results[h]));
      if (column(0) == 0 && columns) ((T*)own.out(0).start)[own.first_row + row(h)] = result;
    }
  }
};
