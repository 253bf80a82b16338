// What the attention kernels share: which keys a query sees, a block's share of the work, and partial results.
//
// A row is one query of one head. The rows that share a KV head under GQA are counted together, heads fastest. Scores
// are in base 2. A launch with too few rows to fill the GPU splits the keys, and `Merge` joins the splits in a fixed
// order.

#pragma once

#include "../../../../kernel/strided.cuh"
#include "../../kv_cache.cuh"
#include "../../position.cuh"

// The most channels of a row that one wave accumulates. A larger head is cut into slices of this size.
constexpr int SLICE = 256;

// The thread's index, from which the compiler can work out nothing ahead of a loop. It would hold all of that in
// registers.
DEV u32 fresh_thread_index() {
  u32 index = thread_index();
  keep(index);
  return index;
}

// A run of keys.
struct Span {
  i32 begin, end;

  DEV bool holds(i32 key) const { return key >= begin && key < end; }
  DEV bool covers(i32 first, i32 last) const { return first >= begin && last <= end; }
};

// One chunk of a row's result over some of the keys. The total and the accumulators are relative to the peak score.
struct Partial {
  Chunk acc = {};
  f32 peak = LOWEST, total = 0;
  u32 padding[2] = {};  // so that a copy moves no undefined bytes

  DEV void absorb(const Partial& other) {
    const f32 joint = max(peak, other.peak), own = exp2(peak - joint), others = exp2(other.peak - joint);
    UNROLL for (int e = 0; e < CHUNK; e++) acc[e] = fma(other.acc[e], others, acc[e] * own);
    total = fma(other.total, others, total * own);
    peak = joint;
  }
  // The same for N at once, none of which waits for another.
  template <int N, class Nth>
  static DEV Partial of_all(Nth nth) {
    Partial all;
    UNROLL for (int i = 0; i < N; i++) all.peak = max(all.peak, nth(i).peak);
    UNROLL for (int i = 0; i < N; i++) {
      const Partial part = nth(i);
      const f32 weight = exp2(part.peak - all.peak);
      UNROLL for (int e = 0; e < CHUNK; e++) all.acc[e] = fma(part.acc[e], weight, all.acc[e]);
      all.total = fma(part.total, weight, all.total);
    }
    return all;
  }
  // The same for those of each run of LANES. The whole wave takes part.
  template <int LANES>
  DEV Partial of_lanes() const {
    Partial all;
    all.peak = wave_max<LANES>(peak);
    const f32 weight = exp2(peak - all.peak);
    UNROLL for (int e = 0; e < CHUNK; e++) all.acc[e] = wave_sum<LANES>(acc[e] * weight);
    all.total = wave_sum<LANES>(total * weight);
    return all;
  }
  DEV Chunk scaled(f32 factor) const {
    Chunk values;
    UNROLL for (int e = 0; e < CHUNK; e++) values[e] = acc[e] * factor;
    return values;
  }
};
static_assert(sizeof(Partial) == 48);

// A block's rows and keys.
struct WorkTile {
  u32 sequence, kv_head, split, first_row;
  // The sequence's queries, where they start in a ragged batch, and its keys.
  u32 queries, start;
  i32 key_len;
  // The block's keys, and where their first tile starts. That may be earlier, since tiles are aligned.
  i32 begin, end, first_tile;
};

struct Work : WorkTile {
  const AttentionArgs& args;

  DEV Work(const AttentionArgs& args, const WorkTile& own = {}) : WorkTile(own), args(args) {}

  // Whether the work tile with this number has rows, and its sequence's figures are in range. The keys are divided in
  // multiples of `grain`, from their length on the device. This awaits the previous kernel as late as it can, and only
  // then lets the next begin, so that `Merge` can `find` its work tile without waiting.
  DEV bool take(u32 block_rows, u32 splits, i32 grain, u32 number = block_index()) {
    const bool found = find(block_rows, splits, grain, number, args.starts.tensor || args.key_len.tensor);
    await_previous_kernel();
    start_next_kernel();
    return found;
  }

  DEV bool find(u32 block_rows, u32 splits, i32 grain, u32 number, bool awaits) {
    locate(block_rows, splits, number);
    if (awaits) await_previous_kernel();
    u64 first = 0, last = args.queries, len;
    if (args.starts.tensor) {
      if (!read_position(args.starts, sequence, 0, first) || !read_position(args.starts, sequence + 1, 0, last)) {
        return false;
      }
      if (last - first > args.queries) return report(args.starts), false;
    }
    start = first, queries = last - first;
    if (!read_position(args.key_len, sequence, args.adds_queries ? queries : 0, len) || !has(0)) return false;
    key_len = len;
    divide(block_rows, splits, grain);
    return true;
  }

  // What the block's work tile will be if the previous kernel does not change the length. It is good only for hints.
  DEV void guess(u32 block_rows, u32 splits, i32 grain) {
    locate(block_rows, splits, block_index());
    queries = args.queries;
    key_len = min(peek_position(args.key_len, sequence, args.adds_queries ? queries : 0), args.key_len.limit - 1);
    divide(block_rows, splits, grain);
  }

  DEV void locate(u32 block_rows, u32 splits, u32 number) {
    const u32 tiles = ceil_div(args.queries * args.group, block_rows);
    const u32 head = number / splits, tile = head / args.kv_heads;
    split = number % splits, kv_head = head % args.kv_heads, sequence = tile / tiles;
    // Later rows see more keys, so they start first.
    first_row = (tiles - 1 - tile % tiles) * block_rows;
  }

  DEV void divide(u32 block_rows, u32 splits, i32 grain) {
    const Span all = {span(0).begin, span(block_rows - 1).end};
    const i32 origin = all.begin & -args.tile_alignment;
    const i32 share = ceil_div<i32>(max(0, all.end - origin), splits * grain) * grain;
    first_tile = origin + split * share;
    begin = max(first_tile, all.begin), end = min(first_tile + share, all.end);
  }

  // Rows count from the block's first. Those past the last repeat it, and are never written.
  DEV bool has(u32 row) const { return first_row + row < queries * args.group; }
  DEV u32 clamped(u32 row) const { return min(first_row + row, queries * args.group - 1); }
  DEV u32 query(u32 row) const { return clamped(row) / args.group; }
  DEV u32 head(u32 row) const { return kv_head * args.group + clamped(row) % args.group; }
  DEV Row row_of(const Strided& operand, u32 row) const {
    return Row(operand, args.starts.tensor ? 0 : sequence, head(row), start + query(row));
  }

  // The keys that the window and causality leave to a row. Neither end moves back from one row to the next.
  DEV Span span(u32 row) const {
    const i32 later = queries - 1 - query(row);
    return {max(0, key_len - 1 - later - args.before), max(0, key_len - max(0, later - args.after))};
  }

  // The keys that are in the span of each of the first rows.
  DEV Span common_span(u32 rows) const { return {span(rows - 1).begin, span(0).end}; }

  // The score for the dot product of a query and a key in its span, after the soft cap and the mask: -INFINITE if
  // hidden.
  DEV f32 adjusted(f32 product, const Row& mask, i32 key) const {
    const f32 score = args.cap != 0 ? args.cap * tanh(product * args.scale_over_cap) : product * args.scale;
    if (!args.mask.data) return score;
    if (mask.type == Row::U8) return mask.start[key * mask.step] ? score : -INFINITE;
    const f32 bias = mask.get(key);
    return bias < args.hiding_bias ? -INFINITE : fma(bias, LOG2_E, score);
  }

  // Without a table, a sequence's keys are one page. Keys outside the block's have the page of its nearest.
  DEV u32 page_of(i32 key) const {
    const u64 entry = min(max(key, begin), end - 1) >> args.page_bits;
    return args.table ? ((const u32*)args.table)[sequence * args.table_strides[0] + entry * args.table_strides[1]]
                      : sequence;
  }
  DEV u32 line_in_page(i32 key) const { return key & ((1u << args.page_bits) - 1); }
  // A key that does not exist counts as zeros. Its row is some other, so that it can be fetched without a branch.
  DEV bool exists(u32 page, i32 key) const { return key >= begin && key < end && page < args.pages; }
  DEV CacheRow cache_row(const Strided& cache, u32 page, i32 key) const {
    const bool real = exists(page, key);
    return CacheRow(cache, real ? page : 0, kv_head, real ? line_in_page(key) : 0);
  }
  DEV void report_bad_page() const { *(u32*)args.key_len.fault_word = args.page_fault; }
  DEV void report_bad_pages(u32 threads) const {
    if (!args.table || begin >= end) return;
    for (i32 entry = (begin >> args.page_bits) + thread_index(); entry <= (end - 1) >> args.page_bits;
         entry += threads) {
      if (page_of(entry << args.page_bits) >= args.pages) report_bad_page();
    }
  }

  // Where a split's partial result lies in the scratch memory.
  DEV Partial& partial_of(u32 row, u32 column, u32 split) const {
    const u64 index = ((u64)sequence * args.kv_heads + kv_head) * args.queries * args.group + first_row + row;
    return ((Partial*)args.partials)[(index * args.d + column) / CHUNK * args.splits + split];
  }

  // Ends a row's softmax over all its keys, and gives the factor for its accumulators.
  DEV f32 close(u32 row, f32 peak, f32 total, bool writes_log_sum_exp) const {
    f32 shrink = 1;
    if (args.sinks.data) {
      const f32 sink = Row(args.sinks).get(head(row)) * LOG2_E, joint = max(peak, sink);
      shrink = exp2(peak - joint), total = fma(total, shrink, exp2(sink - joint)), peak = joint;
    }
    if (args.log_sum_exp.data && writes_log_sum_exp)
      row_of(args.log_sum_exp, row).set(0, (peak + log2(total)) * (1 / LOG2_E));
    return total == 0 ? 0 : shrink / total;
  }

  // Writes the result over the block's keys: to the output if they are all, and otherwise for `Merge`.
  DEV void finish(u32 row, u32 column, const Partial& partial, bool whole) const {
    if (!has(row) || column >= args.d) return;
    if (whole) {
      row_of(args.out, row).store(column, args.d, partial.scaled(close(row, partial.peak, partial.total, column == 0)));
    } else {
      partial_of(row, column, split) = partial;
    }
  }
};
