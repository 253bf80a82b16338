// Split-K, for so small an M and N that only K can fill the GPU. Each slice of K is a GEMM of its own, whose results go
// to scratch memory. A second launch adds them in order, and applies the epilogue.

#include "epilogue.cuh"
#include "gemm_portable.cu"
#include "scheduler.cuh"

template <class F, class X, int... TILING>
struct GemmSplitK : GemmPortable<F, X, WithBias<f32>, PartTiles, TILING...> {
  using Loop = GemmPortable<F, X, WithBias<f32>, PartTiles, TILING...>;

  static DEV void run(const LinearArgs& args, typename Loop::Shared& shared) {
    const u32 slice = swizzled_block_index() / args.work_tiles, first = (u64)slice * args.steps / args.slices;
    const u64 skipped = (u64)first * Loop::TILE_CHUNKS * Loop::Math::CHUNK_BYTES;
    LinearArgs own = args;
    own.first_work_tile = slice * args.work_tiles;
    own.steps = (u64)(slice + 1) * args.steps / args.slices - first;
    own.weight = tile_address<F>(args, first, 0);
    own.bias = nullptr;
    own.x = (const u8*)args.x + skipped;
    own.x_row_bytes -= skipped;
    own.y = (f32*)args.partials + (u64)slice * args.m * args.n;
    own.y_strides[0] = args.n;
    own.y_strides[1] = 1;
    Loop::run(own, shared);
  }
};

// A thread takes one output.
template <class Epilogue>
struct ReduceSplitK {
  static_assert(Epilogue::GATING != Gating::IN_PLACE);
  using Y = typename Epilogue::Output;
  static constexpr int THREADS = 128;
  struct Shared {};

  static DEV void run(const LinearArgs& args, Shared&) {
    const u64 index = (u64)block_index() * THREADS + thread_index();
    const u32 gated = is_interleaved<Epilogue>(args);
    const u32 outputs = args.n >> gated, token = index / outputs, output = index % outputs;
    if (token >= args.m) return;
    const auto total = [&](u32 row) {
      f32 sum = 0;
      for (u64 slice = 0; slice < args.slices; slice++)
        sum += ((const f32*)args.partials)[(slice * args.m + token) * args.n + row];
      return sum + Epilogue::bias(args, row);
    };
    const u32 row = gated ? output / 8 * 16 + output % 8 : output;
    f32 value = total(row);
    if (gated) value = Epilogue::gate(args, value, total(row + 8));
    ((Y*)args.y)[token * args.y_strides[0] + output * args.y_strides[1]] = from_f32<Y>(Epilogue::activate(value));
  }
};
