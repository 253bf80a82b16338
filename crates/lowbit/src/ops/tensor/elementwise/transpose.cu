#include "../../../kernel/elements/elements.cuh"
#include "../../../kernel/elements/walk.cuh"

// A block reads a tile of SIDE × SIDE elements along the input's rows, and writes it along the output's.
template <class C, int SIDE, int WIDTH, class Out, class In>
struct Transpose {
  static constexpr int THREADS = 256, CHUNKS = SIDE / WIDTH, VECTORS = SIDE * CHUNKS / THREADS;
  struct Shared {
    // The padding spreads a column over the banks.
    Out tile[SIDE][SIDE + ceil_div<int>(4, sizeof(Out))];
  };

  // One of a thread's vectors in an operand.
  struct Piece {
    int row, column, len;
    u64 at;

    DEV Piece(const TransposeArgs& args, const Spot<4>& corner, int operand, int vector) {
      row = (vector * THREADS + thread_index()) / CHUNKS, column = thread_index() % CHUNKS * WIDTH;
      const u64 first = corner.at[2 + operand] + column, end = args.lens[operand];
      len = first < end && corner.at[3 - operand] + row < args.lens[1 - operand] ? min<u64>(end - first, WIDTH) : 0;
      at = corner.at[operand] + row * args.pitches[operand] + column;
    }
  };

  static DEV void run(const TransposeArgs& args, Shared& shared) {
    using From = Elements<In, WIDTH>;
    const Spot<4> corner(args.tiles, block_index());
    typename From::Held held[VECTORS];
    UNROLL for (int v = 0; v < VECTORS; v++) {
      const Piece piece(args, corner, 1, v);
      held[v] = From::fetch(args.operands[1], piece.at, piece.len);
    }
    UNROLL for (int v = 0; v < VECTORS; v++) {
      const Piece piece(args, corner, 1, v);
      const auto values = From::template widen<C>(args.operands[1], held[v]);
      UNROLL for (int e = 0; e < WIDTH; e++) shared.tile[piece.row][piece.column + e] = convert<Out>(values[e]);
    }
    sync_block();
    ROLLED for (int v = 0; v < VECTORS; v++) {
      const Piece piece(args, corner, 0, v);
      Vec<Out, WIDTH> items;
      UNROLL for (int e = 0; e < WIDTH; e++) items[e] = shared.tile[piece.column + e][piece.row];
      Elements<Out, WIDTH>::store(args.operands[0], piece.at, piece.len, items);
    }
  }
};
