// `Multiply` of limits.cu with wgmma, which alone reaches Hopper's full rate.
struct WgmmaMultiply {
  static constexpr int THREADS = 256;
  struct Shared {
    alignas(1024) Vec<u32, 4> b[64 * 8];
  };

  static DEV void run(const LimitArgs& args, Shared& shared) {
    const Vec<u32, 4>* data = (const Vec<u32, 4>*)args.data;
    for (int i = thread_index(); i < 64 * 8; i += THREADS) shared.b[i] = data[i];
    Vec<u32, 4> a[4];
    UNROLL for (int s = 0; s < 4; s++) a[s] = data[1024 + 4 * thread_index() + s];
    ptx::fence_proxy_async();
    sync_block();
    f32 sums[8][4] = {}, total = 0;
    UNROLL for (int i = 0; i < 32; i++) ptx::pin(sums[i / 4][i % 4]);
    for (u32 round = 0; round < args.count; round++) {
      ptx::wgmma_fence();
      UNROLL for (int s = 0; s < 4; s++) ptx::wgmma<bf16>(sums, a[s], ptx::swizzled_tile(shared.b, s));
      ptx::wgmma_commit_group();
      ptx::wgmma_wait_group<1>();
    }
    ptx::wgmma_wait_group<0>();
    UNROLL for (int i = 0; i < 32; i++) ptx::pin(sums[i / 4][i % 4]), total += sums[i / 4][i % 4];
    if (total == INFINITE) *(f32*)args.sink = total;
  }
};
