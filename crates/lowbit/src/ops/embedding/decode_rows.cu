// Decodes rows of a weight: those that `ids` names, or without ids all of them.
//
// A wave takes 16 output rows over one tile's depth. Each strand is loaded from whichever tile holds its row, so a
// lookup reads no more than the rows that it wants.

#include "../../weight/gpu/decoders.cuh"

template <class F, class T>
struct DecodeRows {
  static constexpr int THREADS = 256, PARTS = Matrix::A_PARTS;
  struct Shared {};

  static DEV void run(const DecodeRowsArgs& args, Shared&) {
    const u32 steps = ceil_div<u32>(args.k, F::DEPTH);
    const u64 task = (u64)block_index() * (THREADS / WAVE) + wave_index(), first = task / steps * 16;
    const u32 step = task % steps;
    if (first >= args.count) return;

    Tile<F> tile;
    tile.codebook = {(const u8*)args.codebook};
    bool wanted[PARTS], any_fault = false;
    UNROLL for (int p = 0; p < PARTS; p++) {
      const auto [line, quarter] = Matrix::a_place(p);
      const u64 i = min(first + line, args.count - 1);
      const u32 id = args.ids ? ((const u32*)args.ids)[i * args.id_stride] : i;
      wanted[p] = id < args.n && i == first + line;
      any_fault |= id >= args.n;
      // With no rows there is no tile to stand in for a bad id, and every id is bad.
      if (args.n == 0) continue;
      const u32 row = min(id, args.n - 1);
      const u64 index = (u64)step * ceil_div(args.n, 16u) + row / 16;
      tile.strands[p].load((const u8*)args.weight + index * F::BYTES, {(int)(row % 16), quarter});
    }
    if (any_fault) *(u32*)args.fault_word = args.fault;
    if (args.n == 0) return;

    UNROLL for (int span = 0; span < F::DEPTH / 32; span++) {
      Vec<f32, 4> values[2][PARTS];
      tile.values(span, values);
      UNROLL for (int p = 0; p < PARTS; p++) {
        const auto [line, quarter] = Matrix::a_place(p);
        T* out = (T*)args.out + (first + line) * args.out_strides[0];
        UNROLL for (int i = 0; i < 8; i++) {
          const u32 column = step * F::DEPTH + 32 * span + 8 * (i / 2) + 2 * quarter + i % 2;
          if (wanted[p] && column < args.k) out[column * args.out_strides[1]] = from_f32<T>(values[i / 4][p][i % 4]);
        }
      }
    }
  }
};
