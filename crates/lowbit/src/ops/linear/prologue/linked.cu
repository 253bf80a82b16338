// A `Prologue` whose norm first adds the other rank's x to its own.
//
// Each rank has a mailbox of slots, and a slot is a label and a row. The first holds the mailbox's header and a row of
// NaNs. Then a token has two, which the launches use in turn: a rank ends a turn only when the other has begun it, so
// what it writes in the next cannot still be wanted from the one before.
//
// Blocks are numbered in the order in which they start, and a token's first block sends it. So a block never waits for
// one that the blocks before it keep from starting.

#include "../../../kernel/strided.cuh"
#include "prologue.cu"
#include "store.cuh"

struct alignas(128) Label {
  u64 turn, shape;
};

struct Header {
  static constexpr u64 TURN = 1 << 20;
  // The turns so far times TURN, plus the blocks that have started in this one.
  u64 count;
  u64 is_broken;
};

template <class Kind, class To, int TOKENS, Scales SCALES, int ROUNDS, class X, class... Types>
struct LinkedPrologue {
  using Inner = Prologue<Kind, To, TOKENS, SCALES, ROUNDS, X, Types...>;
  static constexpr int THREADS = Inner::THREADS, MIN_BLOCKS = 1;
  static constexpr bool AWAITS_ITSELF = true;
  static_assert(TOKENS == 1);
  struct Shared {
    typename Inner::Shared inner;
    u64 count;
    bool is_broken, has_arrived;
  };

  static DEV void run(const LinkedArgs& both, Shared& shared) {
    const LinkArgs& link = both.link;
    PrologueArgs args = both.prologue;
    Header* header = (Header*)link.own;
    await_previous_kernel();
    if (thread_index() == 0) {
      shared.count = atomic_add(&header->count, 1), shared.is_broken = observe(&header->is_broken);
      if (shared.count % Header::TURN == block_count() - 1) atomic_add(&header->count, Header::TURN - block_count());
    }
    sync_block();
    // The count is out of step only if launches overlap, and must not then lead out of bounds.
    const u32 block = min<u32>(shared.count % Header::TURN, block_count() - 1),
              token = block % args.part_blocks / args.slices;
    const Label label = {shared.count / Header::TURN, (u64)args.k << 32 | args.m << 8 | args.producer.x.element};
    const u64 slot = (1 + 2 * token + label.turn % 2) * link.slot_bytes;

    if (block == token * args.slices && !shared.is_broken) send(args, token, label, (u8*)link.theirs + slot);
    if (thread_index() == 0) shared.has_arrived = receive(link, label, (const Label*)((u8*)link.own + slot));
    sync_block();
    // Not earlier: on a GPU that the ranks share, the next kernel could take the room that the other rank needs.
    start_next_kernel();
    args.producer.theirs = row_in((u8*)link.own + (shared.has_arrived ? slot : 0), args);
    Inner::work(args, shared.inner, block);
  }

  static DEV Strided row_in(u8* slot, const PrologueArgs& args) {
    return {slot + sizeof(Label), {}, 1, args.producer.x.element, true};
  }

  // The whole block takes part.
  static DEV void send(const PrologueArgs& args, u32 token, const Label& label, u8* slot) {
    const Row from = Row(args.producer.x, token).of<X>(), to = Row(row_in(slot, args)).of<X>();
    for (u32 column = thread_index() * CHUNK; column < args.k; column += THREADS * CHUNK) {
      to.store(column, args.k, from.load(column, args.k));
    }
    sync_block();
    if (thread_index() != 0) return;
    ((Label*)slot)->shape = label.shape;
    sync_gpus();
    publish(&((Label*)slot)->turn, label.turn);
  }

  // Whether the row came. If not, it breaks both ends.
  static DEV bool receive(const LinkArgs& link, const Label& wanted, const Label* label) {
    u64* is_broken = &((Header*)link.own)->is_broken;
    for (const u64 start = nanoseconds(); !observe(is_broken);) {
      if (observe(&label->turn) == wanted.turn) {
        sync_gpus();
        if (label->shape == wanted.shape) return true;
        break;
      }
      if (nanoseconds() - start > link.patience) break;
    }
    publish(is_broken, true), publish(&((Header*)link.theirs)->is_broken, true);
    *(u32*)link.fault_word = link.fault;
    return false;
  }
};
