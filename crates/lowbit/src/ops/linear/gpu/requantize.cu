// Decodes a weight of the format F, takes it through the Hadamard transform that its activations get, and rounds it to
// int8 with a scale for each row. A block takes 16 rows, and its waves take their tiles in turn: once for the rows'
// peaks, and once more to write them.

#include "../../../weight/gpu/decoders.cuh"
#include "../prologue/encoded.cuh"
#include "requantized.cuh"

template <class F, int WAVES>
struct Requantize {
  static constexpr int THREADS = WAVES * WAVE, MIN_BLOCKS = 16 / WAVES;
  static constexpr bool AWAITS_ITSELF = true;
  static constexpr u32 ONES = 0x3C003C00, SIGNS = 0x80008000;  // of two f16
  struct Shared {
    Codebook<F> codebook;
    u32 peaks[WAVES][16];
  };

  // The Hadamard matrix of 32, as operands for a span's two steps. Its columns are in an order that leaves quarter q of
  // a row with outputs 8q to 8q + 7.
  struct Hadamard {
    Matrix::B operands[4][2];

    DEV Hadamard() {
      const auto [line, quarter] = Matrix::b_place(0);
      UNROLL for (int i = 0; i < 16; i++) {
        const int pair = i / 4, s = i / 2 % 2, word = i % 2;
        const u32 output = line / 2 * 8 + 2 * pair + line % 2, input = 16 * s + 8 * word + 2 * quarter;
        const u32 first = 0x6996 >> (output & input) / 2 & 1, second = first ^ line % 2;  // the parities
        operands[pair][s][0][word] = ONES | first << 15 | second << 31;
        keep(operands[pair][s][0][word]);
      }
    }
  };
  // A lane's eight outputs in one span of each of its rows.
  using Outputs = f32[4][Matrix::ACCS];

  // Gives `visit` the step, the number within the tile and the outputs of each span in this wave's tiles.
  template <class Visit>
  static DEV void for_each_span(const RequantizeArgs& args, Entries codebook, const Hadamard& hadamard, Visit visit) {
    const u64 step_bytes = (u64)args.row_tiles * F::BYTES;
    ROLLED for (u32 step = wave_index(); step < args.steps; step += WAVES) {
      const u8* bytes = (const u8*)args.weight + (u64)block_index() * F::BYTES + step * step_bytes;
      Tile<F> tile;
      tile.load(bytes, codebook);
      if (step + WAVES < args.steps && 128 * lane_index() < F::BYTES)
        prefetch(bytes + WAVES * step_bytes + 128 * lane_index());
      Fragments<F, f16> fragments;
      fragments.set(tile, args.gain);
      UNROLL for (int chunk = 0; chunk < F::DEPTH / HADAMARD_WIDTH; chunk++) {
        // What this leaves unwritten meets zeros. It also keeps the assembler from starting all the chunks at once.
        if (chunk > 0 && step * F::DEPTH + chunk * HADAMARD_WIDTH >= args.k) break;
        Matrix::A spans[2][2];
        UNROLL for (int j = 0; j < 2; j++) fragments.get(2 * chunk + j, spans[j]);
        // The sum of the two spans gives the first 32 outputs, and their difference the rest.
        UNROLL for (int j = 0; j < 2; j++) {
          Outputs outputs = {};
          UNROLL for (int s = 0; s < 2; s++) {
            Matrix::A a;
            UNROLL for (int i = 0; i < 4; i++) a[i / 2][i % 2] =
                fma2<f16>(spans[1][s][i / 2][i % 2], j ? ONES | SIGNS : ONES, spans[0][s][i / 2][i % 2]);
            UNROLL for (int i = 0; i < 4; i++) Matrix::multiply<f16>(outputs[i], a, hadamard.operands[i][s]);
          }
          visit(step, 2 * chunk + j, outputs);
        }
      }
    }
  }

  static DEV void run(const RequantizeArgs& args, Shared& shared) {
    start_next_kernel();
    shared.codebook.template fill<THREADS>(args.codebook);
    if (F::CODEBOOK_BYTES > 0) sync_block();
    const int wave = wave_index();
    const Hadamard hadamard;
    const Entries codebook = shared.codebook.entries();

    f32 peaks[2] = {}, poisons[2] = {};
    for_each_span(args, codebook, hadamard, [&](u32, int, const Outputs& outputs) {
      UNROLL for (int i = 0; i < 16; i++) peaks[i / 2 % 2] =
          larger(peaks[i / 2 % 2], ptx::abs_f32(outputs[i / 4][i % 4]));
      // That passes over a NaN. But a weight that is not finite spoils all its outputs, so one of them shows it.
      UNROLL for (int p = 0; p < 2; p++) poisons[p] = fma(outputs[0][2 * p], 0.f, poisons[p]);
    });
    UNROLL for (int p = 0; p < 2; p++) {
      const u32 peak = wave_max<4>(bit_cast<u32>(abs(peaks[p] + poisons[p])));  // as bits, a NaN is the largest
      if (Matrix::a_place(p).quarter == 0) shared.peaks[wave][Matrix::a_place(p).line] = peak;
    }
    sync_block();

    await_previous_kernel();
    constexpr int SPANS = Requantized::DEPTH / 32, TILES = F::DEPTH / Requantized::DEPTH;  // of the copy, for one of F
    const u64 step_bytes = (u64)args.row_tiles * Requantized::BYTES;
    u8* first_tile = (u8*)args.out + (u64)block_index() * Requantized::BYTES;
    f32 factors[2];
    UNROLL for (int p = 0; p < 2; p++) {
      const auto [line, quarter] = Matrix::a_place(p);
      u32 bits = 0;
      UNROLL for (int first = 0; first < WAVES; first += 4) bits = max(bits, shared.peaks[first + quarter][line]);
      const f32 peak = bit_cast<f32>(wave_max<4>(bits));
      factors[p] = peak > 0 ? 127 / peak : 0;
      // The transforms of both sides together multiply a dot product by their width.
      f32* scales = (f32*)((u8*)args.out + ceil_div<u32>(args.k, Requantized::DEPTH) * step_bytes) + 16 * block_index();
      if (wave == 0 && quarter == 0) scales[line] = peak / (127 * HADAMARD_WIDTH) / args.gain;
    }
    for_each_span(args, codebook, hadamard, [&](u32 step, int span, const Outputs& outputs) {
      u8* tile = first_tile + (step * TILES + span / SPANS) * step_bytes;
      UNROLL for (int p = 0; p < 2; p++) {
        const auto [line, quarter] = Matrix::a_place(0);
        const auto word = [&](int i) {
          const f32 *first = outputs[i] + 2 * p, *second = outputs[i + 1] + 2 * p;
          return pack_int8({first[0], first[1], second[0], second[1]}, factors[p]);
        };
        // The second row lies 8 below the first, and is swizzled alike.
        const u32 byte = Requantized::byte_of(line, span % SPANS * 32 + 8 * quarter);
        *(Quad*)(tile + byte + 8 * p * Requantized::DEPTH) = {word(0), word(2)};
      }
    });
  }
};
