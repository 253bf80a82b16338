// A thread takes a vector of WIDTH elements that share an index. In a scatter it stands for a position in the sorted
// order of its row's indices, and works only if it has the first of those that are equal.

#include "../../../kernel/elements/elements.cuh"
#include "../../../kernel/elements/walk.cuh"

enum class Action { Gather, Scatter, Add };

template <Action A, class C, int WIDTH, class Near, class Far>
struct Index {
  static constexpr int THREADS = 256;
  struct Shared {};

  static DEV bool is_inside(const IndexArgs& args, u64 id) {
    if (id >= args.bound) *(u32*)args.fault_word = args.fault;
    return id < args.bound;
  }

  static DEV void run(const IndexArgs& args, Shared&) {
    const Spot<4, WIDTH> spot(args.walk, (u64)block_index() * THREADS + thread_index());
    if (spot.len == 0) return;
    const auto load_far = [&](u64 id) {
      return load<C, Far, WIDTH>(args.far, spot.at[2] + id * args.steps[2], spot.len);
    };
    if constexpr (A == Action::Gather) {
      const u64 id = get<i64>(args.ids, spot.at[1]);
      if (is_inside(args, id)) Elements<Near, WIDTH>::store(args.near, spot.at[0], spot.len, load_far(id));
    } else {
      u64 row = spot.at[3];
      const u64 own = take_digit(row, args.count);
      // How far the source at a sorted position is from this thread's own element, along the row.
      const auto apart = [&](u64 position) { return ((const u32*)args.order)[spot.at[3] - own + position] - own; };
      const auto id_at = [&](u64 position) -> u64 {
        return get<i64>(args.ids, spot.at[1] + apart(position) * args.steps[1]);
      };
      const auto load_near = [&](u64 position) {
        return load<C, Near, WIDTH>(args.near, spot.at[0] + apart(position) * args.steps[0], spot.len);
      };
      const u64 id = id_at(own);
      if ((own > 0 && id_at(own - 1) == id) || !is_inside(args, id)) return;
      Vec<C, WIDTH> values;
      if constexpr (A == Action::Add) values = load_far(id);
      u64 position = own;
      do {
        if constexpr (A == Action::Add) {
          const Vec<C, WIDTH> terms = load_near(position);
          UNROLL for (int e = 0; e < WIDTH; e++) values[e] = (Either<IS_REAL<C>, C, u64>)values[e] + terms[e];
        }
      } while (++position < args.count.size && id_at(position) == id);
      if constexpr (A == Action::Scatter) values = load_near(position - 1);
      Elements<Far, WIDTH>::store(args.far, spot.at[2] + id * args.steps[2], spot.len, values);
    }
  }
};
