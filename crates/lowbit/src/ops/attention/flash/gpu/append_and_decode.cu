// `FlashDecode` that first does the work of `KvAppendVectors` for its sequence's one new token, which spares a launch.
//
// Every block of a cluster normalises and rotates the heads that it needs: its first wave the key, the second the
// value, and the others the queries. Only the cluster's first block stores them. The tiles are on their way by then,
// so a wave mends the one that holds the token's slot.

#include "../../../../kernel/strided.cuh"
#include "../../kv_append/head_share.cuh"
#include "../../kv_append/token.cuh"
#include "flash_decode.cu"
#include "tiles.cuh"
#include "work.cuh"

template <class T, int D, int WAVES, int SPLITS, class W, bool HALVES>
struct AppendAndDecode : FlashDecode<T, D, WAVES, SPLITS> {
  using Decode = FlashDecode<T, D, WAVES, SPLITS>;
  static constexpr int LANES = D / (2 * CHUNK), WAVE_HEADS = WAVE / LANES;
  // The parts are the keys, the values and then these.
  static constexpr int QUERIES = 2;
  using Share = HeadShare<T, W, LANES, HALVES>;
  static_assert(Decode::THREADS >= D / 2);

  struct Shared : Decode::Shared {
    typename Share::Angles angles;
    // The token's key and value, and its slot. If it is not cached, the page is none that a tile has.
    PaddedTile<D, 2> token;
    u32 page, line;
  };

  struct NewToken {
    const KvAppendArgs& args;
    Shared& shared;
    const bool is_query;
    // Its line of the queries or of the token.
    const u32 line;
    Share share;
    // It is valid once it has been fetched.
    Token token;

    DEV NewToken(const Work& work, int wave, const KvAppendArgs& args, Shared& shared)
        : args(args),
          shared(shared),
          is_query(wave >= QUERIES),
          line(is_query ? (wave - QUERIES) * WAVE_HEADS + lane_index() / LANES : wave),
          share(args, args.parts[min(wave, QUERIES)], work.sequence,
                is_query ? work.kv_head * work.args.group + line : work.kv_head,
                is_query ? line < work.args.group : lane_index() < LANES),
          token(args, work.sequence) {
      clear(shared.q), clear(shared.token);
    }

    template <class Tile>
    static DEV void clear(Tile& tile) {
      ROLLED for (u32 i = thread_index(); i < sizeof tile / 16; i += Decode::THREADS)((Vec<u32, 4>*)&tile)[i] = {};
    }

    DEV void fetch() {
      token = Token(args, token.index);
      share.fetch();
    }

    DEV void finish(const Work& work) {
      const bool is_in_range = token.is_in_range(args);
      if (thread_index() == Decode::THREADS - 1) {
        const u64 page = token.page(args);
        shared.page = is_in_range && !token.is_padding(args) ? page : ~0u;
        shared.line = token.slot - page * args.page_len;
      }
      if (!is_in_range) return;
      share.transform(token, shared.angles);
      UNROLL for (int c = 0; c < 2; c++) {
        const u32 column = share.columns[c];
        if (column >= share.len) continue;
        *(Vec<u32, 4>*)(is_query ? shared.q.at(line, column) : shared.token.at(line, column)) =
            pack_chunk<T>(share.values[c]);
      }
      if (work.split == 0) share.store(token);
    }

    DEV void mend(typename Decode::Tile& tile, int which, typename Decode::Coordinates at) const {
      const u32 own = shared.line - at[1], column = lane_index() * CHUNK;
      if (at[3] != shared.page || own >= Decode::KEYS) return;
      if (column < D) *(Vec<u32, 4>*)tile.at(own, column) = *(const Vec<u32, 4>*)shared.token.at(which, column);
      sync_wave();
    }
  };

  static DEV void run(const AppendAndDecodeArgs& args, Shared& shared) {
    Decode::template decode<NewToken>(args.decode, shared, args.append, shared);
  }
};
