// The product for so few tokens and rows that only K can fill the chip. Each slice of K is a product of its own, whose
// sums go to scratch memory. A second launch adds them in order.

#include "epilogue.cuh"
#include "gemm_portable.cu"
#include "scheduler.cuh"

template <class F, class X, int... TILING>
struct GemmSplitK : GemmPortable<F, X, f32, Part, TILING...> {
  using Loop = GemmPortable<F, X, f32, Part, TILING...>;

  static DEV void run(const LinearArgs& args, typename Loop::Shared& shared) {
    const u32 slice = job_of_block() / args.jobs, first = (u64)slice * args.steps / args.slices;
    const u64 skipped = (u64)first * Loop::TILE_CHUNKS * Loop::Math::CHUNK_BYTES;
    LinearArgs own = args;
    own.first_job = slice * args.jobs, own.steps = (u64)(slice + 1) * args.steps / args.slices - first;
    own.weight = tile_address<F>(args, first, 0), own.bias = nullptr;
    own.x = (const u8*)args.x + skipped, own.x_row_bytes -= skipped;
    own.y = (f32*)args.partials + (u64)slice * args.m * args.n, own.y_strides[0] = args.n, own.y_strides[1] = 1;
    Loop::run(own, shared);
  }
};

// A thread takes one output.
template <class Y>
struct ReduceSplitK {
  static constexpr int THREADS = 128;
  struct Shared {};

  static DEV void run(const LinearArgs& args, Shared&) {
    const u64 index = (u64)block_index() * THREADS + thread_index();
    const u32 outputs = args.n >> args.gated, token = index / outputs, output = index % outputs;
    if (token >= args.m) return;
    const auto total = [&](u32 row) {
      f32 sum = 0;
      for (u64 slice = 0; slice < args.slices; slice++)
        sum += ((const f32*)args.partials)[(slice * args.m + token) * args.n + row];
      return sum + bias_of(args, row);
    };
    const u32 row = args.gated ? output / 8 * 16 + output % 8 : output;
    f32 value = total(row);
    if (args.gated) value = times_sigmoid(value, value) * total(row + 8);
    ((Y*)args.y)[token * args.y_strides[0] + output * args.y_strides[1]] = from_f32<Y>(value);
  }
};
