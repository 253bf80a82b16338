// A pass in f32 arithmetic, on any types and strides, for heads of up to D. LANES threads keep a row of the state in
// their registers, and take it through one token after another.

#include "../../../../kernel/strided.cuh"
#include "segment.cuh"

template <int D>
struct ScalarPass {
  static constexpr int LANES = 4, THREADS = D * LANES + WAVE, TOKENS = 16, OWNED = D / LANES;
  struct Shared {
    f32 q[TOKENS][D], k[TOKENS][D], v[TOKENS][D];
    alignas(16) f32 results[TOKENS][D + 4];
  };

  static DEV void run(const PassArgs& args, Shared& shared) {
    const Segment segment(args);
    const u32 row = thread_index() / LANES;
    const auto column = [](int i) { return i * LANES + thread_index() % LANES; };
    f32 state[OWNED];
    UNROLL for (int i = 0; i < OWNED; i++) state[i] = segment.state(args.from).load(row, column(i), row <= args.e);

    for (u32 first = segment.begin; first < segment.end; first += TOKENS) {
      ROLLED for (int index = thread_index(); index < TOKENS * D; index += THREADS) {
        const u32 line = index / D, at = index % D, token = first + line;
        const auto has = [&](const Strided& operand, u32 size) { return at < segment.channels(operand, token, size); };
        shared.q[line][at] = has(args.q, args.d) ? feature(segment.token(args.q, token).get(at)) : 0;
        shared.k[line][at] = has(args.k, args.d) ? feature(segment.token(args.k, token).get(at)) : 0;
        shared.v[line][at] = has(args.v, args.e) ? segment.token(args.v, token).get(at) : 0;
      }
      sync_block();
      ROLLED for (u32 line = 0; line < min<u32>(TOKENS, segment.end - first); line++) {
        const f32 value = row < args.e ? shared.v[line][row] : 1;
        f32 result = 0;
        UNROLL for (int i = 0; i < OWNED; i++) {
          state[i] = fma(value, shared.k[line][column(i)], state[i]);
          result = fma(shared.q[line][column(i)], state[i], result);
        }
        result = wave_sum<LANES>(result);
        if (row <= args.e && thread_index() % LANES == 0) shared.results[line][row] = result;
      }
      sync_block();
      ROLLED for (int index = thread_index(); index < TOKENS * D / CHUNK && segment.answers(); index += THREADS) {
        const u32 line = index / (D / CHUNK);
        segment.write(first + line, index % (D / CHUNK) * CHUNK, shared.results[line], shared.results[line][args.e]);
      }
    }
    UNROLL for (int i = 0; i < OWNED; i++) segment.state(args.to).store(row, column(i), state[i], row <= args.e);
  }
};
