// A stand-in for libamdhip64 and libhiprtc over the simulator, so that the HIP driver's own calls can be run with no
// GPU. `cargo xtask test` builds it against ROCm 6's headers, with DEVICE_CODE as the path of ../device.
//
// It is as lazy as the runtime may be: a stream's work is done only when something waits for it.

#include <dlfcn.h>
#include <elf.h>
#include <fcntl.h>
#include <hip/hip_runtime_api.h>
#include <hip/hiprtc.h>
#include <hip/library_types.h>
#include <sys/mman.h>
#include <unistd.h>

#include <bit>
#include <chrono>
#include <cstring>
#include <deque>
#include <fstream>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <sstream>
#include <utility>
#include <vector>

// Another namespace keeps this copy of the simulator apart from the one that `sim:` devices load.
namespace stand_in {
// clang-format off: these are in the order of their dependencies
#include "../device/base.cuh"
#include "../device/sim/interface.h"
#include "../device/sim/block.cpp"
#include "../device/sim/memory.cpp"
#include "../device/sim/scheduler.cpp"
#include "../device/sim/numbers.cpp"
#include "../device/sim/matrix.cpp"
// clang-format on
}  // namespace stand_in

namespace sim = stand_in::sim;
using Work = std::function<void()>;
using Clock = std::chrono::steady_clock;

struct ihipGraph {
  std::deque<Work> work;
};
struct hipGraphExec : ihipGraph {
  bool destroyed;
};
struct ihipStream_t {
  int gpu;
  std::deque<Work> work;
  ihipGraph* capture;

  void run_until(auto done) {
    for (; !work.empty() && !done(); work.pop_front()) work.front()();
  }
};
struct ihipEvent_t {
  ihipStream_t* stream;
  Clock::time_point time;

  bool reached() const { return time != Clock::time_point(); }
  void await() {
    stream->run_until([&] { return reached(); });
  }
};
struct ihipModuleSymbol_t {
  int gpu;
  const sim::Program* program;
};
struct _hiprtcProgram {
  std::string source, log, code;
};

namespace {

constexpr struct {
  const char* target;
  bool integrated;
} GPUS[] = {{"gfx90c:xnack-", true},
            {"gfx1103", true},
            {"gfx942:sramecc+:xnack-", false},
            {"gfx950", false},
            {"gfx906", false}};
constexpr size_t CAPACITY = size_t(8) << 30;

// Handles are never freed, so the lock is all that they need.
std::mutex mutex;
thread_local int current_gpu;
thread_local hipStreamCaptureMode capture_mode = hipStreamCaptureModeGlobal;
// Whether the thread has begun a capture that is not relaxed.
thread_local bool strict_capture;
ihipStream_t default_streams[] = {{0}, {1}, {2}, {3}, {4}};

hipStream_t resolve(hipStream_t stream) { return stream ? stream : &default_streams[current_gpu]; }

bool is_forbidden() { return strict_capture && capture_mode != hipStreamCaptureModeRelaxed; }

hipError_t locked(auto body) {
  const std::lock_guard lock(mutex);
  body();
  return hipSuccess;
}

hipError_t enqueue(hipStream_t stream, Work work) {
  stream = resolve(stream);
  if (stream->gpu != current_gpu) return hipErrorInvalidHandle;
  return locked([&] { (stream->capture ? stream->capture->work : stream->work).push_back(work); });
}

[[noreturn]] void crash(const char* reason) {
  fprintf(stderr, "HIP's stand-in: %s\n", reason);
  abort();
}

// A file in memory that a child process can open too.
std::string temporary(std::string_view bytes) {
  const std::string path = "/proc/" + std::to_string(getpid()) + "/fd/" + std::to_string(memfd_create("kernel", 0));
  std::ofstream(path) << bytes;
  return path;
}

std::string contents(const std::string& path) { return (std::stringstream() << std::ifstream(path).rdbuf()).str(); }

// Uncached memory is a file, which another process can map too.
struct Mapping {
  pid_t process;
  int file;
  size_t bytes;
};
std::map<void*, Mapping> mappings;

hipError_t map(void** memory, int file) {
  const Mapping mapping = {getpid(), file, (size_t)lseek(file, 0, SEEK_END)};
  *memory = mmap(nullptr, mapping.bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  return *memory == MAP_FAILED ? hipErrorInvalidValue : locked([&] { mappings[*memory] = mapping; });
}

hipError_t with_mapping(void* memory, auto use) {
  const std::lock_guard lock(mutex);
  return mappings.contains(memory) ? (use(mappings[memory]), hipSuccess) : hipErrorInvalidValue;
}

}  // namespace

hipError_t hipRuntimeGetVersion(int* version) { return *version = 6'03'00001, hipSuccess; }
const char* hipGetErrorString(hipError_t) { return "refused by the stand-in"; }
hipError_t hipGetLastError() { return hipSuccess; }
hipError_t hipGetDeviceCount(int* count) { return *count = std::size(GPUS), hipSuccess; }
hipError_t hipGetDevice(int* gpu) { return *gpu = current_gpu, hipSuccess; }
hipError_t hipSetDevice(int gpu) { return current_gpu = gpu, hipSuccess; }
hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int gpu) {
  *properties = {.name = "Stand-in", .multiProcessorCount = 4, .integrated = GPUS[gpu].integrated};
  strcpy(properties->gcnArchName, GPUS[gpu].target);
  return hipSuccess;
}

hipError_t hipMemGetInfo(size_t* free, size_t* total) { return *free = *total = CAPACITY, hipSuccess; }
hipError_t hipMalloc(void** memory, size_t bytes) {
  if (is_forbidden()) return hipErrorStreamCaptureUnsupported;
  return bytes > CAPACITY || posix_memalign(memory, 256, bytes) ? hipErrorOutOfMemory : hipSuccess;
}
hipError_t hipFree(void* memory) {
  return strict_capture ? hipErrorStreamCaptureUnsupported : (free(memory), hipSuccess);
}
hipError_t hipExtMallocWithFlags(void** memory, size_t bytes, unsigned flags) {
  if (is_forbidden()) return hipErrorStreamCaptureUnsupported;
  if (flags != hipDeviceMallocUncached) return hipErrorInvalidValue;
  const int file = memfd_create("uncached", MFD_CLOEXEC);
  return bytes > CAPACITY || ftruncate(file, bytes) ? hipErrorOutOfMemory : map(memory, file);
}
hipError_t hipMemGetAddressRange(void** base, size_t* bytes, void* memory) {
  return with_mapping(memory, [&](const Mapping& mapping) { *base = memory, *bytes = mapping.bytes; });
}
hipError_t hipIpcGetMemHandle(hipIpcMemHandle_t* handle, void* memory) {
  return with_mapping(memory, [&](const Mapping& mapping) { memcpy(handle, &mapping, sizeof mapping); });
}
hipError_t hipIpcOpenMemHandle(void** memory, hipIpcMemHandle_t handle, unsigned flags) {
  Mapping theirs;
  memcpy(&theirs, &handle, sizeof theirs);
  if (theirs.process == getpid()) return hipErrorInvalidContext;
  if (flags != hipIpcMemLazyEnablePeerAccess) return hipErrorInvalidValue;
  const std::string path = "/proc/" + std::to_string(theirs.process) + "/fd/" + std::to_string(theirs.file);
  return map(memory, open(path.c_str(), O_RDWR | O_CLOEXEC));
}
hipError_t hipDeviceCanAccessPeer(int* can, int gpu, int peer) {
  return *can = gpu != peer && !GPUS[gpu].integrated && !GPUS[peer].integrated, hipSuccess;
}
hipError_t hipDeviceEnablePeerAccess(int peer, unsigned) {
  static bool is_enabled[std::size(GPUS)][std::size(GPUS)];
  const std::lock_guard lock(mutex);
  return std::exchange(is_enabled[current_gpu][peer], true) ? hipErrorPeerAccessAlreadyEnabled : hipSuccess;
}
hipError_t hipHostMalloc(void** memory, size_t bytes, unsigned) { return hipMalloc(memory, bytes); }
hipError_t hipHostGetDevicePointer(void** device, void* host, unsigned) { return *device = host, hipSuccess; }
hipError_t hipMemcpyDtoDAsync(void* to, void* from, size_t bytes, hipStream_t stream) {
  return enqueue(stream, [=] { memcpy(to, from, bytes); });
}
hipError_t hipMemcpyHtoDAsync(void* to, void* from, size_t bytes, hipStream_t stream) {
  return hipMemcpyDtoDAsync(to, from, bytes, stream);
}
hipError_t hipMemcpyDtoHAsync(void* to, void* from, size_t bytes, hipStream_t stream) {
  return hipMemcpyDtoDAsync(to, from, bytes, stream);
}
hipError_t hipMemsetD8Async(void* to, unsigned char value, size_t bytes, hipStream_t stream) {
  return enqueue(stream, [=] { memset(to, value, bytes); });
}

hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
  const auto* header = (const Elf64_Ehdr*)image;
  const size_t bytes = header->e_shoff + header->e_shnum * header->e_shentsize;
  *module = (hipModule_t)dlopen(temporary({(const char*)image, bytes}).c_str(), RTLD_NOW);
  return *module ? hipSuccess : hipErrorInvalidImage;
}
hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name) {
  *function = new ihipModuleSymbol_t{current_gpu, (const sim::Program*)dlsym(module, name)};
  return (*function)->program ? hipSuccess : hipErrorNotFound;
}
hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned blocks, unsigned blocks_y, unsigned blocks_z,
                                 unsigned threads, unsigned threads_y, unsigned threads_z, unsigned shared_bytes,
                                 hipStream_t stream, void** params, void** extra) {
  stream = resolve(stream);
  if (function->gpu != stream->gpu) return hipErrorInvalidHandle;
  if (!blocks || blocks_y * blocks_z * threads_y * threads_z != 1) return hipErrorInvalidConfiguration;
  if (params || extra[0] != HIP_LAUNCH_PARAM_BUFFER_POINTER || extra[2] != HIP_LAUNCH_PARAM_BUFFER_SIZE ||
      extra[4] != HIP_LAUNCH_PARAM_END) {
    return hipErrorInvalidValue;
  }
  const auto args = std::make_shared<stand_in::TensorMap[]>(4096 / sizeof(stand_in::TensorMap));
  memcpy(args.get(), extra[1], *(size_t*)extra[3]);
  const unsigned wave = GPUS[stream->gpu].target[3] == '9' ? 64 : 32;
  return enqueue(stream, [=] {
    static auto* workspace = (sim::Block*)mmap(nullptr, sizeof(sim::Block), PROT_READ | PROT_WRITE,
                                               MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    sim::Launch launch = {function->program, {(uintptr_t)args.get()}, nullptr, 0, blocks, threads, wave, shared_bytes};
    sim::lowbit_run(&launch, workspace);
    if (launch.failure[0]) crash(launch.failure);
  });
}

hipError_t hipStreamCreateWithFlags(hipStream_t* stream, unsigned) {
  return *stream = new ihipStream_t{current_gpu}, hipSuccess;
}
hipError_t hipStreamSynchronize(hipStream_t stream) {
  stream = resolve(stream);
  if (stream->capture) return hipErrorStreamCaptureUnsupported;
  return locked([&] { stream->run_until([] { return false; }); });
}
hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t event, unsigned) {
  return enqueue(stream, [=] { event->await(); });
}
hipError_t hipStreamDestroy(hipStream_t stream) { return hipStreamSynchronize(stream); }

hipError_t hipEventCreate(hipEvent_t* event) { return *event = new ihipEvent_t{}, hipSuccess; }
hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
  event->stream = stream = resolve(stream);
  return stream->capture ? hipErrorCapturedEvent : enqueue(stream, [=] { event->time = Clock::now(); });
}
hipError_t hipEventQuery(hipEvent_t event) {
  if (is_forbidden()) return hipErrorStreamCaptureUnsupported;
  const std::lock_guard lock(mutex);
  return event->reached() ? hipSuccess : hipErrorNotReady;
}
hipError_t hipEventSynchronize(hipEvent_t event) {
  return locked([&] { event->await(); });
}
hipError_t hipEventElapsedTime(float* millis, hipEvent_t start, hipEvent_t end) {
  if (hipEventQuery(start) || hipEventQuery(end)) return hipErrorNotReady;
  return *millis = std::chrono::duration<float, std::milli>(end->time - start->time).count(), hipSuccess;
}
hipError_t hipEventDestroy(hipEvent_t) { return hipSuccess; }

hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode* mode) {
  return std::swap(*mode, capture_mode), hipSuccess;
}
hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus* status) {
  return *status = stream->capture ? hipStreamCaptureStatusActive : hipStreamCaptureStatusNone, hipSuccess;
}
hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode mode) {
  strict_capture = mode != hipStreamCaptureModeRelaxed;
  return stream->capture ? hipErrorIllegalState : locked([&] { stream->capture = new ihipGraph; });
}
hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t* graph) {
  strict_capture = false;
  return stream->capture ? locked([&] { *graph = std::exchange(stream->capture, nullptr); }) : hipErrorIllegalState;
}
hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t* executable, hipGraph_t graph, unsigned long long) {
  return *executable = new hipGraphExec{*graph}, hipSuccess;
}
hipError_t hipGraphLaunch(hipGraphExec_t executable, hipStream_t stream) {
  return enqueue(stream, [=] {
    if (executable->destroyed) crash("a graph was destroyed before its replay");
    for (const Work& work : executable->work) work();
  });
}
hipError_t hipGraphDestroy(hipGraph_t graph) { return delete graph, hipSuccess; }
hipError_t hipGraphExecDestroy(hipGraphExec_t executable) {
  return locked([&] { executable->destroyed = true; });
}

hiprtcResult hiprtcCreateProgram(hiprtcProgram* program, const char* source, const char*, int, const char**,
                                 const char**) {
  return *program = new _hiprtcProgram{source}, HIPRTC_SUCCESS;
}
// Compiles the source for the host, with the simulator's builtins in place of the GPU's.
hiprtcResult hiprtcCompileProgram(hiprtcProgram program, int count, const char** options) {
  std::string target, source = "#define lowbit stand_in\n" + program->source;
  for (std::string_view option : std::vector(options, options + count)) {
    if (option.starts_with("--offload-arch=")) target = option.substr(option.find('=') + 1);
  }
  if (target != "gfx942" && target != "gfx1103") crash("like ROCm 6.3's, this hiprtc crashes on an unknown target");
  source.insert(source.find("#line 1 \"amd.cuh\""), "#include <sim/interface.h>\n#include <sim/amdgcn.cuh>\n");

  Dl_info self;
  dladdr((void*)hiprtcCompileProgram, &self);
  const std::string code = temporary(""), log = temporary("");
  const std::string command =
      "\"${LOWBIT_CLANG:-clang++}\" -std=c++20 -O1 -march=x86-64-v3 -fno-strict-aliasing -fvisibility=hidden "
      "-shared -fPIC -I'" DEVICE_CODE "' '" +
      std::string(self.dli_fname) + "' -x c++ " + temporary(source) + " -o " + code + " 2>" + log;
  const bool failed = system(command.c_str());
  program->code = contents(code), program->log = contents(log);
  return failed ? HIPRTC_ERROR_COMPILATION : HIPRTC_SUCCESS;
}
hiprtcResult hiprtcGetProgramLogSize(hiprtcProgram program, size_t* bytes) {
  return *bytes = program->log.size(), HIPRTC_SUCCESS;
}
hiprtcResult hiprtcGetProgramLog(hiprtcProgram program, char* log) {
  return program->log.copy(log, -1), HIPRTC_SUCCESS;
}
hiprtcResult hiprtcGetCodeSize(hiprtcProgram program, size_t* bytes) {
  return *bytes = program->code.size(), HIPRTC_SUCCESS;
}
hiprtcResult hiprtcGetCode(hiprtcProgram program, char* code) { return program->code.copy(code, -1), HIPRTC_SUCCESS; }
hiprtcResult hiprtcDestroyProgram(hiprtcProgram* program) { return delete *program, HIPRTC_SUCCESS; }

#include "hipblaslt_stand_in.cpp"
#include "rccl_stand_in.cpp"
