// What both passes share: a block's segment of one head.
//
// The values get one more channel, which is all ones. Its row of the state is the sum of the keys' features, and its
// result is what the others are divided by.

DEV f32 feature(f32 x) { return x > 0 ? x + 1 : exp2(LOG2_E * x); }

struct Segment {
  const PassArgs& args;
  u32 sequence, head, number, begin, end;

  DEV Segment(const PassArgs& args) : args(args), number(block_index() % args.segments) {
    const u32 index = block_index() / args.segments;
    sequence = index / args.heads, head = index % args.heads;
    begin = number * args.segment_len, end = min(begin + args.segment_len, args.len);
  }

  DEV bool adds() const { return args.k.data; }
  DEV bool answers() const { return args.q.data; }

  DEV Row token(const Strided& operand, u32 index) const { return Row(operand, sequence, head, index); }
  // How many channels there are to read of a token, if it has `size` when it exists.
  DEV u32 channels(const Strided& operand, u32 index, u32 size) const { return operand.data && index < end ? size : 0; }

  // The place of a value of the state, or nothing if it has none.
  DEV f32* find(const States& states, u32 row, u32 column) const {
    if (!states.first.data || row > args.e || column >= args.d) return nullptr;
    return (f32*)(token(states.first, row).start + number * states.segment_stride) + column * states.first.step;
  }
  DEV void load_state(f32& value, u32 row, u32 column) const {
    const f32* place = find(args.from, row, column);
    value = place ? *place : 0;
  }
  DEV void store_state(f32 value, u32 row, u32 column) const {
    if (f32* place = find(args.to, row, column)) *place = value;
  }

  // Divides and writes the results of the tokens from `first` on.
  template <int THREADS, int TOKENS, int LINE>
  DEV void write(const f32 (&results)[TOKENS][LINE], u32 first) const {
    constexpr int CHUNKS = LINE / CHUNK;
    ROLLED for (int index = thread_index(); index < TOKENS * CHUNKS; index += THREADS) {
      const u32 line = index / CHUNKS, column = index % CHUNKS * CHUNK;
      if (first + line >= end || column >= args.e) continue;
      const f32 total = results[line][args.e], scale = total == 0 ? 0 : 1 / total;
      Chunk values = *(const Chunk*)&results[line][column];
      UNROLL for (int e = 0; e < CHUNK; e++) values[e] *= scale;
      token(args.out, first + line).store(column, args.e, values);
    }
  }
};
