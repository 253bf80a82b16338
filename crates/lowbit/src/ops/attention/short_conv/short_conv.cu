// The short convolution. T is the type of x, the gates and the output, and W of the weight and the bias. Either may
// be Any. Unless W is, the weight is given as one row. If it DECODES, each sequence has one token.
//
// A thread takes a chunk of the channels through a run of one sequence's tokens, with the last inputs in its registers.
// The first run reads the state, so it writes the new one too: another block could do that too soon.

#include "../../../kernel/strided.cuh"
#include "../slots/sequence.cuh"
#include "step.cuh"

template <class T, class W, int WIDTH, bool HAS_GATES, bool DECODES>
struct ShortConv {
  static constexpr int THREADS = 128, KEPT = WIDTH - 1;
  static constexpr bool AWAITS_ITSELF = true, IS_TYPED = !SAME<T, Any>;
  // The tokens whose loads are in flight at once.
  static constexpr int BATCH = !IS_TYPED || WIDTH > 4 ? 1 : 4;
  // Left to itself, the compiler would save registers by starting some loads late.
  static constexpr int MIN_BLOCKS = 1;
  struct Shared {};

  struct Input {
    Fetched x, gate;
  };

  const ShortConvArgs& args;
  Sequence sequence;
  u32 channel;

  DEV Row row(const Strided& of, u32 token) const { return Row(of, sequence.start + token).of<T>(); }
  DEV Row state(int kept) const {
    const Row row(args.state, sequence.slot, kept);
    return IS_TYPED ? row.of<f32>() : row;
  }

  // Zeros unless the token `exists`.
  DEV Fetched fetch(const Strided& of, u32 token, bool exists) const {
    return row(of, token).fetch(channel, exists ? args.channels : 0);
  }
  DEV Fetched fetch_gate(const Strided& gate, u32 token, bool exists) const {
    return HAS_GATES ? fetch(gate, token, exists && gate.data) : Fetched{};
  }
  DEV Input fetch_input(u32 token, bool exists = true) const {
    return {fetch(args.x, token, exists), fetch_gate(args.input_gate, token, exists)};
  }

  DEV Chunk gated(Chunk values, const Strided& gate, const Fetched& fetched) const {
    if (!HAS_GATES || !gate.data) return values;
    const Chunk factors = row(gate, 0).widen(fetched);
    UNROLL for (int e = 0; e < CHUNK; e++) values[e] *= factors[e];
    return values;
  }
  DEV Chunk widen(const Input& input) const {
    return gated(row(args.x, 0).widen(input.x), args.input_gate, input.gate);
  }

  // The inputs just before a token, the oldest first.
  DEV void load_inputs(Chunk (&inputs)[WIDTH], u32 token) const {
    UNROLL for (int i = 0; i < KEPT; i++) inputs[i] = widen(fetch_input(token - KEPT + i));
  }

  // In the weight's order: a channel's taps are neighbours.
  DEV void load_weights(Chunk (&weights)[WIDTH]) const {
    if constexpr (SAME<W, Any>) {
      UNROLL for (int i = 0; i < WIDTH * CHUNK; i++) {
        weights[i / CHUNK][i % CHUNK] = Row(args.weight, min(channel + i / WIDTH, args.channels - 1)).get(i % WIDTH);
      }
    } else {
      const Row flat = Row(args.weight).of<W>();
      UNROLL for (int i = 0; i < WIDTH; i++) weights[i] = flat.load((u64)channel * WIDTH + i * CHUNK, ~0ull);
    }
  }

  DEV void convolve(u32 begin, u32 end) {
    Input batch[BATCH];
    Fetched output_gates[BATCH];
    const auto fetch_token = [&](int place, u32 token) {
      batch[place] = fetch_input(token, token < end);
      output_gates[place] = fetch_gate(args.output_gate, token, token < end);
    };
    UNROLL for (int b = 0; b < BATCH; b++) fetch_token(b, begin + b);
    Chunk inputs[WIDTH], weights[WIDTH];
    if (begin) {
      load_inputs(inputs, begin);
    } else {
      UNROLL for (int i = 0; i < KEPT; i++) inputs[i] = state(i).load(channel, args.channels);
    }
    load_weights(weights);
    const Chunk bias = Row(args.bias).of<W>().load(channel, args.bias.data ? args.channels : 0);

    ROLLED for (u32 first = begin; first < end; first += BATCH) {
      UNROLL for (int b = 0; b < BATCH; b++) {
        if (first + b >= end) break;
        // Or the compiler keeps each strided element's offset in registers, which a wide filter needs.
        if (!IS_TYPED && WIDTH > 4) conceal(channel);
        inputs[KEPT] = widen(batch[b]);
        Chunk sums = bias;
        UNROLL for (int i = 0; i < WIDTH * CHUNK; i++) {
          sums[i / WIDTH] = fma(weights[i / CHUNK][i % CHUNK], inputs[i % WIDTH][i / WIDTH], sums[i / WIDTH]);
        }
        if (args.silu) {
          UNROLL for (int e = 0; e < CHUNK; e++) sums[e] = times_sigmoid(sums[e], sums[e]);
        }
        row(args.out, first + b).store(channel, args.channels, gated(sums, args.output_gate, output_gates[b]));
        fetch_token(b, first + b + BATCH);
        UNROLL for (int i = 0; i < KEPT; i++) inputs[i] = inputs[i + 1];
      }
    }

    if (begin) return;
    if (end < sequence.len) load_inputs(inputs, sequence.len);
    UNROLL for (int i = 0; i < KEPT; i++) state(i).store(channel, args.channels, inputs[i]);
  }

  static DEV void run(const ShortConvArgs& args, Shared&) {
    if constexpr (DECODES) return ShortConvStep<T, W, WIDTH, HAS_GATES, THREADS>::run(args);
    const u32 blocks_per_run = ceil_div<u32>(args.channels, THREADS * CHUNK), run = block_index() / blocks_per_run;
    const u32 runs = ceil_div(args.batch.longest, args.run_len), begin = run % runs * args.run_len;
    const u32 channel = (block_index() % blocks_per_run * THREADS + thread_index()) * CHUNK;
    const u32 index = run / runs;
    start_next_kernel();
    await_previous_kernel();
    ShortConv own{args, Sequence(args.batch, index), channel};
    const u32 end = min(begin + args.run_len, own.sequence.len);
    if (begin >= end || channel >= args.channels) return;
    if (!own.sequence.is_padding()) return own.convolve(begin, end);
    for (u32 token = begin; token < end; token++) own.row(args.out, token).store(channel, args.channels, Chunk{});
  }
};
