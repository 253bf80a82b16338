// What the attention kernels share: which keys a query sees, a block's share of the work, and partial results.
//
// A row is one query of one head; the rows that share a head of keys are counted together, heads fastest. Scores are
// in base 2. A launch with too few rows to fill the chip splits the keys, and `Merge` joins the splits in a fixed
// order.

// Which keys a query sees. A kernel knows masks only through these questions.
struct Mask {
  i32 key_len, queries;
  bool causal;

  // Neither this query nor an earlier one sees a key from here on.
  DEV i32 end(i32 query) const { return causal ? max(0, key_len - (queries - 1 - query)) : key_len; }
  // Whether this query and all later ones see every key before `key_end`.
  DEV bool sees_all(i32 query, i32 key_end) const { return key_end <= end(query); }
  DEV bool sees(i32 query, i32 key) const { return key < end(query); }
};

// One chunk of a row's result over some of the keys. The total and the sums are relative to the peak score.
struct Partial {
  Chunk sums = {};
  f32 peak = LOWEST, total = 0;
  u32 padding[2] = {};  // so that a copy moves no undefined bytes

  DEV void absorb(const Partial& other) {
    const f32 joint = max(peak, other.peak), own = exp2(peak - joint), others = exp2(other.peak - joint);
    UNROLL for (int e = 0; e < CHUNK; e++) sums[e] = fma(other.sums[e], others, sums[e] * own);
    total = fma(other.total, others, total * own);
    peak = joint;
  }
};
static_assert(sizeof(Partial) == 48);

// A block's rows and keys.
struct Job {
  const AttentionArgs& args;
  u32 sequence, kv_head, split, first_row;
  Mask mask;
  i32 begin, end;

  // Whether the key length is in range. The keys are divided in multiples of `grain`, from their length on the device.
  DEV bool take(u32 rows_a_block, u32 splits, i32 grain) {
    const u32 tiles = ceil_div(args.rows, rows_a_block), head = block_index() / splits, tile = head / args.kv_heads;
    split = block_index() % splits, kv_head = head % args.kv_heads, sequence = tile / tiles;
    // Later rows see more keys, so they start first.
    first_row = (tiles - 1 - tile % tiles) * rows_a_block;
    u64 key_len;
    if (!read_position(args.key_len, sequence, 0, key_len)) return false;
    mask = {(i32)key_len, (i32)(args.rows / args.group), args.causal != 0};
    const i32 seen = mask.end(query(rows_a_block - 1)), share = ceil_div<i32>(seen, splits * grain) * grain;
    begin = split * share, end = min(begin + share, seen);
    return true;
  }

  // Rows count from the block's first. Those past the last repeat it, and are never written.
  DEV u32 clamped(u32 row) const { return min(first_row + row, args.rows - 1); }
  DEV i32 query(u32 row) const { return clamped(row) / args.group; }
  DEV Row row_of(const Strided& operand, u32 row) const {
    return Row(operand, sequence, kv_head * args.group + clamped(row) % args.group, query(row));
  }

  // Where a split's partial result lies in the scratch memory.
  DEV Partial& slot(u32 row, u32 column, u32 split) const {
    const u64 index = ((u64)sequence * args.kv_heads + kv_head) * args.rows + first_row + row;
    return ((Partial*)args.partials)[((index * args.splits + split) * args.d + column) / CHUNK];
  }

  // Writes the result over the block's keys: to the output if they are all, and otherwise for `Merge`.
  DEV void finish(u32 row, u32 column, Partial partial, bool whole) const {
    if (first_row + row >= args.rows || column >= args.d) return;
    if (whole) {
      const f32 scale = partial.total == 0 ? 0 : 1 / partial.total;
      UNROLL for (int e = 0; e < CHUNK; e++) partial.sums[e] *= scale;
      row_of(args.out, row).store(column, args.d, partial.sums);
    } else {
      slot(row, column, split) = partial;
    }
  }
};
