// The delta rule token by token, in f32.
// T is the type of q, k, v and the output, if they have one and all rows are aligned, or else Any.
//
// LANES threads keep a row of the state in their registers. Teams of threads first bring a few tokens to shared memory.

#include "head.cuh"

template <class T, int ROWS>
struct DeltaSteps {
  static constexpr int THREADS = 128, LANES = 8, HELD = ROWS * LANES / THREADS;
  static constexpr int TEAM = DK / CHUNK, TOKENS = THREADS / TEAM, PIECES = DK / 4 / LANES;
  static constexpr bool IS_TYPED = !SAME<T, Any>;
  using Piece = Vec<f32, 4>;
  using Pieces = Piece[PIECES];

  struct Token {
    alignas(16) f32 q[DK], k[DK];
    f32 v[ROWS], decay, beta;
  };
  struct Shared {
    Token tokens[TOKENS];
  };

  static DEV u32 row(int held) { return thread_index() / LANES + held * (THREADS / LANES); }
  static DEV u32 column(int piece) { return 4 * (thread_index() % LANES + piece * LANES); }

  static DEV Piece load(const Row& state, u32 column) {
    if (IS_TYPED || state.aligned) return *(const Piece*)(state.start + 4 * column);
    Piece piece;
    UNROLL for (int e = 0; e < 4; e++) piece[e] = ((const f32*)state.start)[(column + e) * state.step];
    return piece;
  }
  static DEV void store(const Row& state, u32 column, const Piece& piece) {
    if (IS_TYPED || state.aligned) {
      *(Piece*)(state.start + 4 * column) = piece;
    } else {
      UNROLL for (int e = 0; e < 4; e++)((f32*)state.start)[(column + e) * state.step] = piece[e];
    }
  }

  static DEV void stage_scaled(const DeltaArgs& args, Chunk values, f32 scale, f32* to) {
    f32 squares = 0;
    UNROLL for (int e = 0; e < CHUNK; e++) squares = fma(values[e], values[e], squares);
    scale *= norm_factor(args, wave_sum<TEAM>(squares));
    UNROLL for (int e = 0; e < CHUNK; e++) values[e] *= scale;
    *(Chunk*)to = values;
  }

  // A team past the sequence's end repeats its last token, to take part in its wave's shuffles.
  static DEV void stage(const HeadRows<ROWS>& own, u32 first, Shared& shared) {
    const DeltaArgs& args = own.args;
    if (first + wave_index() * (WAVE / TEAM) >= own.sequence.len) return;
    const u32 team = thread_index() / TEAM, member = thread_index() % TEAM;
    const u32 token = own.sequence.start + min(first + team, own.sequence.len - 1);
    const Row q = Row(args.q, token, own.key_head).of<T>(), k = Row(args.k, token, own.key_head).of<T>();
    const Row v = Row(args.v, token, own.head).of<T>();
    const bool has_values = member < ROWS / CHUNK;
    const Fetched query = q.fetch(member * CHUNK, args.dk), key = k.fetch(member * CHUNK, args.dk);
    const Fetched values = v.fetch(own.first_row + member * CHUNK, has_values ? args.dv : 0);
    const Gates gates(args, token, own.head);

    Token& staged = shared.tokens[team];
    stage_scaled(args, q.widen(query), args.scale, staged.q + member * CHUNK);
    stage_scaled(args, k.widen(key), 1, staged.k + member * CHUNK);
    if (has_values) *(Chunk*)&staged.v[member * CHUNK] = v.widen(values);
    if (member == 0) staged.decay = decay_of(gates.log_decay(args)), staged.beta = gates.beta(args);
  }

  static DEV f32 dot(const Pieces& a, const Pieces& b) {
    Piece sums = {};
    UNROLL for (int i = 0; i < 4 * PIECES; i++) sums[i % 4] = fma(a[i / 4][i % 4], b[i / 4][i % 4], sums[i % 4]);
    return wave_sum<LANES>((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }

  static DEV void step(Pieces (&state)[HELD], const Token& token, f32 (&results)[HELD]) {
    Pieces q, k;
    UNROLL for (int p = 0; p < PIECES; p++) k[p] = *(const Piece*)&token.k[column(p)];
    UNROLL for (int h = 0; h < HELD; h++) {
      const f32 update = token.beta * (token.v[row(h)] - token.decay * dot(state[h], k));
      UNROLL for (int p = 0; p < PIECES; p++) {
        UNROLL for (int e = 0; e < 4; e++) state[h][p][e] = fma(update, k[p][e], token.decay * state[h][p][e]);
      }
    }
    UNROLL for (int p = 0; p < PIECES; p++) q[p] = *(const Piece*)&token.q[column(p)];
    UNROLL for (int h = 0; h < HELD; h++) results[h] = dot(state[h], q);
  }

  static DEV void run(const DeltaArgs& args, Shared& shared) {
    HeadRows<ROWS> own(args);
    if (!own.begin(THREADS)) return;
    Pieces state[HELD] = {};
    const auto for_pieces = [&](auto visit) {
      UNROLL for (int h = 0; h < HELD; h++) {
        const Row stored = own.state(row(h));
        const u32 columns = own.has(row(h)) ? args.dk : 0;
        UNROLL for (int p = 0; p < PIECES; p++) {
          if (column(p) < columns) visit(stored, column(p), state[h][p]);
        }
      }
    };
    for_pieces([](const Row& from, u32 column, Piece& piece) { piece = load(from, column); });

    ROLLED for (u32 first = 0; first < own.sequence.len; first += TOKENS) {
      if (first) sync_block();
      stage(own, first, shared);
      sync_block();
      ROLLED for (u32 index = 0; index < min<u32>(TOKENS, own.sequence.len - first); index++) {
        f32 results[HELD];
        step(state, shared.tokens[index], results);
        const Row out = own.out(first + index).template of<T>();
        UNROLL for (int h = 0; h < HELD; h++) {
          if (column(0) == 0 && own.has(row(h))) out.set(own.first_row + row(h), results[h]);
        }
      }
    }
    for_pieces([](const Row& to, u32 column, Piece& piece) { store(to, column, piece); });
  }
};
