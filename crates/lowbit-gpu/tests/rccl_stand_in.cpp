// RCCL's all-reduce for the stand-in's GPUs, in one process. Every rank enqueues a sum before any waits for it.

#include <atomic>
#include <thread>

namespace rccl {

constexpr int SUCCESS = 0, INVALID_ARGUMENT = 4, FLOAT32 = 7, SUM = 0, MOST_RANKS = 4;

struct Group {
  std::atomic<int> joined;
  struct Sum {
    float* values[MOST_RANKS];
    hipStream_t streams[MOST_RANKS];
    bool reached[MOST_RANKS], done;
  };
  std::deque<Sum> sums;
};
struct Id {
  Group* group;
  char rest[120];
};
struct Member {
  Group* group;
  int rank, ranks, gpu;
  size_t calls;
};

extern "C" {

const char* ncclGetErrorString(int) { return "refused by the stand-in"; }
int ncclGetUniqueId(Id* id) { return *id = {new Group{}}, SUCCESS; }
int ncclCommDestroy(Member*) { return SUCCESS; }

int ncclCommInitRank(Member** member, int ranks, Id id, int rank) {
  if (rank >= ranks || ranks > MOST_RANKS) return INVALID_ARGUMENT;
  for (++id.group->joined; id.group->joined < ranks;) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  return *member = new Member{id.group, rank, ranks, current_gpu}, SUCCESS;
}

int ncclAllReduce(float* from, float* to, size_t count, int type, int op, Member* member, hipStream_t stream) {
  if (from != to || type != FLOAT32 || op != SUM || resolve(stream)->gpu != member->gpu) return INVALID_ARGUMENT;
  Group::Sum* sum;
  (void)locked([&] {
    auto& sums = member->group->sums;
    sum = member->calls < sums.size() ? &sums[member->calls] : &sums.emplace_back();
    sum->values[member->rank] = to, sum->streams[member->rank] = resolve(stream), ++member->calls;
  });
  return enqueue(stream, [=] {
    sum->reached[member->rank] = true;
    for (int rank = 0; rank < member->ranks; ++rank) {
      if (!sum->streams[rank]) crash("a rank waits for a sum that another has not enqueued");
      sum->streams[rank]->run_until([&] { return sum->reached[rank]; });
    }
    if (std::exchange(sum->done, true)) return;
    for (size_t at = 0; at < count; ++at) {
      float total = 0;
      for (int rank = 0; rank < member->ranks; ++rank) total += sum->values[rank][at];
      for (int rank = 0; rank < member->ranks; ++rank) sum->values[rank][at] = total;
    }
  });
}

}  // extern "C"
}  // namespace rccl
