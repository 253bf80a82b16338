// Joins the splits of a cluster's blocks through their shared memory, in a fixed order. Each block has a partial result
// for each of up to CHUNKS chunks, and block c % CLUSTER receives those of chunk c.

#pragma once

#include "work.cuh"

template <int CLUSTER, int CHUNKS>
struct ClusterMerge {
  Partial inbox[CHUNKS / CLUSTER][CLUSTER];
  u64 arrived;

  // For one thread. The cluster's barrier must come between this and the first `send`.
  DEV void init(u32 rank, u32 chunks) {
    ptx::mbarrier_init(&arrived, 1);
    ptx::mbarrier_arrive_expect_tx(&arrived, (chunks + CLUSTER - 1 - rank) / CLUSTER * sizeof inbox[0]);
  }

  DEV void send(u32 rank, u32 chunk, const Partial& partial) {
    const u32 owner = chunk % CLUSTER;
    const u32 place = ptx::mapa(&inbox[chunk / CLUSTER][rank], owner), barrier = ptx::mapa(&arrived, owner);
    ptx::st_async(place, {partial.acc[0], partial.acc[1], partial.acc[2], partial.acc[3]}, barrier);
    ptx::st_async(place + 16, {partial.acc[4], partial.acc[5], partial.acc[6], partial.acc[7]}, barrier);
    ptx::st_async(place + 32, {partial.peak, partial.total}, barrier);
  }

  // Visits this block's chunks, each with its result over all the splits. A lane takes one split of one chunk.
  template <int THREADS, class Visit>
  DEV void receive(u32 rank, u32 chunks, Visit visit) {
    ROLLED for (u32 first = wave_index() * WAVE; first + rank < chunks; first += THREADS) {
      const u32 own = (first + lane_index()) / CLUSTER, chunk = own * CLUSTER + rank;
      ptx::mbarrier_wait_parity(&arrived, 0);
      const Partial all = inbox[own][lane_index() % CLUSTER].template of_lanes<CLUSTER>();
      if (lane_index() % CLUSTER == 0 && chunk < chunks) visit(chunk, all);
    }
  }
};

// A block alone has nothing to merge.
template <int CHUNKS>
struct ClusterMerge<1, CHUNKS> {};
