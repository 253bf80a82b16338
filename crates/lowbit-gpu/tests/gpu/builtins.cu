// RDNA 3's builtins, with arguments that the primitives never give them. x holds whether a is signed, whether b is,
// whether to clamp, the sum to start from, and a number that the second half of the wave adds to its a.
struct Builtins {
  static constexpr int THREADS = WAVE;
  struct Shared {};

  static DEV void run(const Words& args, Shared&) {
    const u32 *x = (const u32*)args.x, a = 0xFEFEFEFE + lane_index() / 16 * x[4], b = 0xFDFDFDFD;
    const Ints<8> sums =
        __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32(x[0], Ints<4>(a), x[1], Ints<4>(b), Ints<8>(x[3]), x[2]);
    ((u32*)args.y)[0] = sums[0];
    ((u32*)args.y)[1] = __builtin_amdgcn_sudot4(x[0], a, x[1], b, x[3], x[2]);
  }
};
