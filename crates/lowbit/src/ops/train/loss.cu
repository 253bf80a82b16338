#include "../../kernel/elements/elements.cuh"
#include "../../kernel/elements/walk.cuh"

// Writes the gradient of the squared error, and each block's share of the loss, for a reduction to add up.
template <int WIDTH, class Gradient, class Prediction, class Target>
struct SquaredError {
  static constexpr int THREADS = 256, WAVES = THREADS / WAVE;
  struct Shared {
    f32 of_waves[WAVES];
  };

  static DEV void run(const LossArgs& args, Shared& shared) {
    const f32 factor = (args.scale ? *(const f32*)args.scale : 1) * (2 * args.inverse_count);
    f32 sum = 0;
    for (u64 i = block_index() * THREADS + thread_index(); i < args.walk.count; i += block_count() * THREADS) {
      const Spot<3, WIDTH> spot(args.walk, i);
      auto errors = load<f32, Prediction, WIDTH>(args.operands[1], spot.at[1], spot.len);
      const auto targets = load<f32, Target, WIDTH>(args.operands[2], spot.at[2], spot.len);
      UNROLL for (int e = 0; e < WIDTH; e++) {
        const f32 error = errors[e] - targets[e];
        sum += error * error, errors[e] = error * factor;
      }
      Elements<Gradient, WIDTH>::store(args.operands[0], spot.at[0], spot.len, errors);
    }
    sum = wave_sum(sum * args.inverse_count);
    if (lane_index() == 0) shared.of_waves[thread_index() / WAVE] = sum;
    sync_block();
    sum = wave_sum<WAVES>(shared.of_waves[lane_index() % WAVES]);
    if (thread_index() == 0) ((f32*)args.shares)[block_index()] = sum;
  }
};
