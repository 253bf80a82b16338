// A block's accumulators with wgmma, for 16-bit sides that both lie along k. Each of two warpgroups has 128 rows and
// all the columns. Columns are the instruction's first operand, so that there can be as few as 64.

#include "../../../kernel/operands.cuh"
#include "tiled.cu"

template <class T, int LINES, bool IS_ALONG>
struct SwizzledTile {
  static_assert(IS_ALONG && sizeof(T) == 2);
  static constexpr bool ALONG = true;
  static constexpr int ITEMS = 8, CHUNKS = 8, DEPTH = CHUNKS * ITEMS, HEIGHT = LINES;
  alignas(1024) u8 bytes[LINES][128];

  DEV u8* chunk(u32 row, u32 index) { return &bytes[row][16 * (index ^ row % 8)]; }
};

template <class T, int ROWS, int COLUMNS>
struct WgmmaAccumulators {
  static_assert(ROWS == 256);
  static constexpr int THREADS = 8 * WAVE, MIN_BLOCKS = 1, BAND = ROWS, BUSY = 1, PANELS = COLUMNS / 64;
  template <class Of, int LINES, bool ALONG>
  using TileOf = SwizzledTile<Of, LINES, ALONG>;

  AccTile acc[PANELS][16] = {};
  const int row = wave_index() / 4 * 128, column = wave_index() % 4 * 16;

  DEV WgmmaAccumulators() { pin(); }
  DEV void pin() { UNROLL for (int i = 0; i < 64 * PANELS; i++) ptx::pin(acc[i / 64][i / 4 % 16][i % 4]); }

  static DEV void publish() {
    ptx::wgmma_wait_group<BUSY>();
    ptx::fence_proxy_async();
  }
  DEV void finish() {
    ptx::wgmma_wait_group<0>();
    pin();
  }

  template <class A, class B>
  DEV void add(const A& a_tile, const B& b_tile) {
    ptx::wgmma_fence();
    UNROLL for (int step = 0; step < 4; step++) {
      UNROLL for (int panel = 0; panel < PANELS; panel++) {
        ptx::wgmma_shared<T, true>(acc[panel], ptx::swizzled_tile(b_tile.bytes[64 * panel], step),
                                   ptx::swizzled_tile(a_tile.bytes[row], step));
      }
    }
    ptx::wgmma_commit_group();
  }

  template <class Visit>
  DEV void each(int, Visit visit) const {
    UNROLL for (int t = 0; t < 16 * PANELS; t++) {
      UNROLL for (int i = 0; i < Matrix::ACCS; i++) {
        visit(row + t % 16 * 8 + Matrix::acc_column(i), t / 16 * 64 + column + acc_row(i), acc[t / 16][t % 16][i]);
      }
    }
  }
};
