// `KvAppend` for aligned heads of one float type, which it moves in whole chunks, as head_share.cuh describes.

#include "../../../kernel/strided.cuh"
#include "head_share.cuh"
#include "token.cuh"

template <class T, class W, int LANES, bool HALVES>
struct KvAppendVectors {
  static constexpr int THREADS = max(128, LANES* CHUNK), HEADS = WAVE / LANES;
  static constexpr bool AWAITS_ITSELF = true;
  using Share = HeadShare<T, W, LANES, HALVES>;
  using Shared = typename Share::Angles;

  static DEV void run(const KvAppendArgs& args, Shared& angles) {
    start_next_kernel();
    const u32 blocks_per_token = ceil_div<u32>(args.waves, THREADS / WAVE), index = block_index() / blocks_per_token;
    const u32 wave = block_index() % blocks_per_token * (THREADS / WAVE) + wave_index();
    u32 wave_of_part = min(wave, args.waves - 1);
    const PartArgs& part = part_of<HEADS>(args, wave_of_part);
    const u32 head = wave_of_part * HEADS + lane_index() / LANES;
    Share share(args, part, index, head, wave < args.waves && head < part.heads);
    await_previous_kernel();

    const Token token(args, index);
    share.fetch();
    if (!token.is_in_range(args)) return;
    share.transform(token, angles);
    share.store(token);
  }
};
