//! Matmuls in f32. A group is decoded once, and tokens pass it eight at a time with their accumulators in registers.

use bytemuck::{Pod, Zeroable};

use super::panel::{Accumulators, Arithmetic, Kernel, Tokens, Walk, prefetch_ahead};
use crate::Format;
use crate::cpu::simd::{Isa, Simd, with_simd};
use crate::weight::cpu::decoders::{Decoder, GROUP, Group, fp8};
use crate::weight::cpu::{Fields, PANEL, Packed};

/// Enough independent accumulators to keep two multipliers busy, and few enough for sixteen registers.
const TOKENS: usize = 8;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(super) struct Native([f32; GROUP]);

impl Arithmetic for Native {
    #[inline(always)]
    fn encode(values: &[f32; GROUP], _: i32) -> Self {
        Self(*values)
    }

    #[inline(always)]
    fn accumulate<S: Simd, D: Decoder>(
        simd: S,
        groups: &[Group<S>],
        tokens: Tokens<Self>,
        row: usize,
        acc: &mut [Accumulators],
    ) {
        for (vector, group) in groups.iter().enumerate() {
            dequantize_and_multiply(simd, group, D::ZERO, tokens, row + vector * S::LANES, acc);
        }
    }
}

/// All formats share one copy of this.
#[inline(never)]
fn dequantize_and_multiply<S: Simd>(
    simd: S,
    group: &Group<S>,
    zero: i32,
    tokens: Tokens<Native>,
    row: usize,
    acc: &mut [Accumulators],
) {
    simd.enter(
        #[inline(always)]
        || {
            let mut columns = [simd.float(0.0); GROUP];
            for (w, columns) in columns.as_chunks_mut::<4>().0.iter_mut().enumerate() {
                for (byte, column) in columns.iter_mut().enumerate() {
                    let code = simd.convert(group.codes[w] >> (8 * byte) & simd.word(255)) + simd.float(-zero as f32);
                    *column = simd.mul_add(code, group.factors[w / 4], group.offsets[w / 4]);
                }
            }
            multiply(simd, &columns, tokens, row, acc);
        },
    )
}

#[inline(always)]
fn multiply<S: Simd>(simd: S, columns: &[S::Floats], tokens: Tokens<Native>, row: usize, acc: &mut [Accumulators]) {
    let (tiles, rest) = tokens.rows.as_chunks::<TOKENS>();
    let (tile_accs, rest_accs) = acc.as_chunks_mut();
    for (rows, acc) in tiles.iter().zip(tile_accs) {
        tile(simd, columns, rows.map(|row| &row[tokens.group]), row, acc);
    }
    for (token, acc) in rest.iter().zip(rest_accs) {
        tile(simd, columns, [&token[tokens.group]], row, std::array::from_mut(acc));
    }
}

/// Each group is summed from zero, which keeps the rounding error of a long row small.
#[inline(always)]
fn tile<S: Simd, const T: usize>(
    simd: S,
    columns: &[S::Floats],
    tokens: [&Native; T],
    row: usize,
    acc: &mut [Accumulators; T],
) {
    let mut partial = [simd.float(0.0); T];
    #[expect(clippy::needless_range_loop, reason = "with a second exit, as from `zip`, the sums leave their registers")]
    for k in 0..GROUP.min(columns.len()) {
        for t in 0..T {
            partial[t] = simd.mul_add(columns[k], simd.float(tokens[t].0[k]), partial[t]);
        }
    }
    for t in 0..T {
        let acc = &mut acc[t].0[row..];
        simd.store(simd.load(acc) + partial[t], acc);
    }
}

/// For a format without integer codes.
pub(super) fn of_floats(format: Format) -> Kernel<Native> {
    let multiply = match format {
        Format::Fp8 => walk_fp8,
        Format::F16 => walk::<{ Format::F16 as usize }>,
        Format::Bf16 => walk::<{ Format::Bf16 as usize }>,
        _ => walk::<{ Format::F32 as usize }>,
    };
    Kernel { multiply, zero: 0 }
}

fn walk_fp8(isa: Isa, weight: &Packed, walks: &mut [Walk<Native>]) {
    with_simd!(isa, simd => for group in 0..weight.columns / GROUP {
        for walk in walks.iter_mut() {
            step_fp8(simd, walk, group);
        }
    });
}

#[inline(always)]
fn step_fp8<S: Simd>(simd: S, walk: &mut Walk<Native>, group: usize) {
    let block_bytes = PANEL * fp8::BYTES;
    let block = &walk.panel[group / fp8::GROUPS * block_bytes..][..block_bytes];
    let in_block = group % fp8::GROUPS;
    let row_bytes = fp8::BYTES / fp8::GROUPS;
    for row in (0..PANEL).step_by(S::LANES) {
        prefetch_ahead(simd, block, (in_block * PANEL + row) * row_bytes, S::LANES * row_bytes, block_bytes);
        let columns = fp8::decode(Fields { simd, block, row }, in_block);
        multiply(simd, &columns, Tokens { rows: walk.tokens, group }, row, walk.acc);
    }
}

fn walk<const FORMAT: usize>(isa: Isa, weight: &Packed, walks: &mut [Walk<Native>]) {
    with_simd!(isa, simd => for group in 0..weight.columns.div_ceil(GROUP) {
        for walk in walks.iter_mut() {
            step(simd, const { Format::ALL[FORMAT] }, walk, group);
        }
    });
}

#[inline(always)]
fn step<S: Simd>(simd: S, format: Format, walk: &mut Walk<Native>, group: usize) {
    let block_bytes = PANEL * if format == Format::F32 { 4 } else { 2 };
    let blocks = walk.panel[group * GROUP * block_bytes..].chunks_exact(block_bytes).take(GROUP);
    let columns = &mut [simd.float(0.0); GROUP][..blocks.len()];
    for pass in 0..PANEL / S::LANES {
        let row = pass * S::LANES;
        for (k, (column, block)) in columns.iter_mut().zip(blocks.clone()).enumerate() {
            if k % (PANEL / S::LANES) == pass {
                prefetch_ahead(simd, block, 0, block_bytes, GROUP * block_bytes);
            }
            let fields = Fields { simd, block, row };
            *column = match format {
                Format::F16 => fields.f16(0),
                Format::Bf16 => fields.bf16(0),
                _ => fields.f32(0),
            };
        }
        multiply(simd, columns, Tokens { rows: walk.tokens, group }, row, walk.acc);
    }
}
