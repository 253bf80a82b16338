// The delta rule over a chunk of tokens at once, and what `DeltaPrepare` hands to a scan for it.
//
// Let S be the state before the chunk. A key or a query is its length times a unit vector, and γ is the logarithm of
// the decay from the chunk's start through a token. Token j's *residual* is the update that it would make if it were
// the chunk's only token:
//
//     r[j] = β[j] |k[j]| (v[j] − exp(γ[j]) S k[j])
//
// The tokens' true updates follow from the residuals through T = (I + diag(β |k|²) G)⁻¹, where G is the part below the
// diagonal of the unit keys' dot products. With the unit keys K, and the causal dot products P of unit queries with
// them,
//
//     out[i] = exp(γ[i]) S q[i] + |q[i]| Σ r[j] exp(γ[i] − γ[j]) (P T)[i][j]
//     S ← exp(γ[last]) S + Σ r[j] exp(γ[last] − γ[j]) (Tᵀ K)[j]
//
// What multiplies the residuals there is the chunk's *solution*. It does not depend on the state, its entries are about
// 1 at most, and the cancellation between similar keys has taken place in it before it is rounded.

#pragma once

#include "../../../../kernel/operands.cuh"
#include "head.cuh"

constexpr int TOKENS = 32;
// The padding of a line in shared memory spreads eight of them over all banks.
constexpr int SOLUTION_COLUMNS = DK + TOKENS, SOLUTION_LINE = 2 * SOLUTION_COLUMNS + 16, KEY_LINE = 2 * DK + 16;

using Words = Vec<u32, CHUNK / 2>;
// A row for each residual: its share in each column of the state, and then in each token's output.
using Solution = Words[TOKENS][SOLUTION_COLUMNS / CHUNK];

// With keys and queries as they lie in memory, a residual is `value v − recall S k`, and an output is
// `output (query S q + the residuals' shares)`. `value` is NaN for a token whose key or gates are not finite.
struct alignas(16) Factors {
  f32 value[TOKENS], recall[TOKENS], query[TOKENS], output[TOKENS];
  f32 decay;
};
static_assert(sizeof(Factors) == (4 * TOKENS + 4) * sizeof(f32));

// Where the solution and the factors are, for the chunk that starts at a sequence's token `first`.
DEV u64 chunk_number(const DeltaArgs& args, const Sequence& sequence, u32 first, u32 head) {
  return (u64)(sequence.start / TOKENS + sequence.index + first / TOKENS) * args.heads + head;
}

DEV bool is_finite(f32 x) { return abs(x) < INFINITE; }

// Visits each of a lane's accumulators, with its row and its column.
template <int TILES, class Visit>
DEV void for_accumulators(AccTile (&tiles)[TILES], Visit visit) {
  UNROLL for (int t = 0; t < TILES; t++) {
    UNROLL for (int i = 0; i < Matrix::ACCS; i++) {
      visit(tiles[t][i], acc_row(i), t * Matrix::COLUMNS + Matrix::acc_column(i));
    }
  }
}
