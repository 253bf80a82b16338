// Ends every kernel's source: makes an entry point, named LOWBIT_ENTRY, of the struct `Kernel` that takes `Args`.

// For a kernel that does not say, or says zero. Zero leaves the choice to the compiler.
#ifndef LOWBIT_MIN_BLOCKS
#define LOWBIT_MIN_BLOCKS 0
#endif

namespace entry {

template <class K>
DEV constexpr int min_blocks() {
  if constexpr (requires { requires K::MIN_BLOCKS > 0; }) {
    return K::MIN_BLOCKS;
  } else {
    return LOWBIT_MIN_BLOCKS;
  }
}

template <class K>
DEV constexpr int cluster() {
  if constexpr (requires { K::CLUSTER; }) {
    return K::CLUSTER;
  } else {
    return 1;
  }
}

template <class K>
DEV constexpr bool spreads() {
  return requires { requires K::SPREADS; };
}

template <class K>
DEV void run(const Args& args, u8* shared) {
  if constexpr (!requires { requires K::AWAITS_ITSELF; }) {
    start_next_kernel();
    await_previous_kernel();
  }
  K::run(args, *(typename K::Shared*)shared);
}

// The host reads `lowbit_shape` from the binary, so that these figures are written only in the kernel.
struct Shape {
  u32 threads = Kernel::THREADS;
  u32 shared_bytes = __is_empty(Kernel::Shared) ? 0 : sizeof(Kernel::Shared);
  u32 cluster = entry::cluster<Kernel>();
  u32 spreads = entry::spreads<Kernel>();
};

static_assert(Kernel::THREADS > 0 && Kernel::THREADS <= 1024 && Kernel::THREADS % WAVE == 0,
              "a block is a whole number of waves, and at most 1024 threads");
static_assert(alignof(Kernel::Shared) <= 1024);

extern "C" {
#if defined(__CUDACC_RTC__)

__device__ Shape lowbit_shape{};

#if __CUDA_ARCH__ >= 700
#define GRID_CONSTANT __grid_constant__
#else
#define GRID_CONSTANT
#endif

__global__ void __launch_bounds__(Kernel::THREADS, min_blocks<Kernel>()) LOWBIT_ENTRY(const GRID_CONSTANT Args args) {
  extern __shared__ __align__(1024) u8 shared[];
  run<Kernel>(args, shared);
}

#elif defined(__HIP__)

__attribute__((device, used)) Shape lowbit_shape{};

// A CU spreads its waves over four execution units.
constexpr int WAVES_PER_EU = max(1, ceil_div(min_blocks<Kernel>() * Kernel::THREADS / WAVE, 4));

__attribute__((global, amdgpu_flat_work_group_size(Kernel::THREADS, Kernel::THREADS),
               amdgpu_waves_per_eu(WAVES_PER_EU))) void
LOWBIT_ENTRY(const Args args) {
  extern __attribute__((shared, aligned(1024))) u8 shared[];
  run<Kernel>(args, shared);
}

#else

// The linker's names for the bounds of this library, which holds the kernel's constant tables.
extern __attribute__((visibility("hidden"))) const u8 __ehdr_start[], _end[];

SIM_EXPORT Shape lowbit_shape{};
SIM_EXPORT sim::Program LOWBIT_ENTRY = {
    [](const void* args, u8* shared) { run<Kernel>(*(const Args*)args, shared); },
    __ehdr_start,
    _end,
};

#endif
}

}  // namespace entry
