use std::f64::consts::TAU;
use std::iter::successors;

use arrayvec::ArrayVec;

use super::rope::MAX_PAIRS;
use super::{Pairing, Part, Pass, Rope, step};
use crate::Result;
use crate::cpu::Cpu;
use crate::cpu::math::sin_cos;
use crate::cpu::rows::{MIN_TASK_VALUES, Rows, RowsMut, load};
use crate::cpu::simd::with_simd;
use crate::error::Fault;
use crate::ops::norm::cpu::RowNorm;

/// A [`Part`] that threads share.
struct Shared<'a> {
    x: Option<Rows<'a, 4>>,
    out: RowsMut<'a, 4>,
    norm: Option<RowNorm<'a>>,
    rotated: bool,
    heads: usize,
    /// The lines in a page, if it is a cache.
    lines: Option<usize>,
}

/// The angles of a [`Rope`], as threads share them.
struct Angles<'a> {
    /// The cosines and the sines, in place of the frequencies.
    table: Option<[Rows<'a, 2>; 2]>,
    frequencies: ArrayVec<f64, MAX_PAIRS>,
    magnitude: f32,
}

pub(super) fn run(cpu: &Cpu, pass: Pass) -> Result<()> {
    let heads = pass.heads();
    let position_limit = pass.position_limit();
    let signed_slots = pass.slots.filter(|_| pass.has_signed_slots());
    let Pass { parts, tokens, d, rope, position, slots, limit } = pass;
    // A token's position, and its slot unless it is padding.
    let place = |token| match [position, slots.unwrap_or(position)].map(|given| given.of(token) + token * step(given)) {
        [position, _] if position >= position_limit => Err(Fault::Position),
        [position, _] if signed_slots.is_some_and(|slots| (slots.of(token) as i32) < 0) => Ok((position, None)),
        [_, slot] if slot >= limit => Err(Fault::Slot),
        [position, slot] => Ok((position, Some(slot))),
    };
    (0..tokens).filter_map(|token| place(token).err()).for_each(|fault| cpu.report(fault));
    // A tensor may name a slot twice, which two threads must not write at once.
    let may_repeat = parts[0].cached && step(slots.unwrap_or(position)) == 0;
    let least = if may_repeat { tokens } else { MIN_TASK_VALUES / (heads * d) };

    let isa = cpu.isa;
    let angles = rope.filter(|rope| rope.pairs(d) > 0).map(|rope| Angles::new(&rope, d));
    let pairs = rope.map_or(0, |rope| rope.pairs(d));
    let pairing = rope.map(|rope| rope.pairing).unwrap_or_default();
    let parts: ArrayVec<_, 3> = parts.iter_mut().map(Shared::new).collect();
    cpu.run_ranges(tokens, least, 2 * d + 2 * pairs, |tokens, room| {
        let (rows, room) = room.split_at_mut(2 * d);
        let (sines, cosines) = room.split_at_mut(pairs);
        let (row, room) = rows.split_at_mut(d);
        with_simd!(isa, _ => for token in tokens {
            let Ok((position, slot)) = place(token) else { continue };
            if let Some(angles) = &angles {
                angles.write(position, sines, cosines);
            }
            for part in &parts {
                let [page, line] = match (part.lines, slot) {
                    (None, _) => [0, token],
                    (Some(lines), Some(slot)) => [slot / lines, slot % lines],
                    (Some(_), None) => continue,
                };
                for head in 0..part.heads {
                    // SAFETY: a token's line belongs to its task alone, as does its slot if there are other tasks.
                    unsafe { part.out.load_input(&part.x, [0, token, head, 0], row) };
                    if let Some(norm) = &part.norm {
                        norm.apply(row, room);
                    }
                    if part.rotated {
                        rotate(row, sines, cosines, pairing);
                    }
                    // SAFETY: as above.
                    unsafe { part.out.store([page, line, head, 0], row) };
                }
            }
        });
    })
}

impl<'a> Shared<'a> {
    fn new(Part { x, out, norm, rotated, cached }: &'a mut Part) -> Self {
        Self {
            x: x.map(Rows::new),
            norm: norm.as_ref().map(RowNorm::new),
            rotated: *rotated,
            heads: out.shape()[2],
            lines: cached.then(|| out.shape()[1]),
            out: RowsMut::new(out),
        }
    }
}

impl<'a> Angles<'a> {
    fn new(rope: &Rope<'a>, d: usize) -> Self {
        let table = rope.table.map(|table| table.map(Rows::new));
        Self { table, frequencies: frequencies(rope, d), magnitude: rope.magnitude }
    }

    #[inline(always)]
    fn write(&self, position: usize, sines: &mut [f32], cosines: &mut [f32]) {
        if let Some([cos, sin]) = &self.table {
            cos.load([position, 0], cosines);
            sin.load([position, 0], sines);
        } else {
            for ((sin, cos), turns) in sines.iter_mut().zip(&mut *cosines).zip(&self.frequencies) {
                (*sin, *cos) = sin_cos(position as f64 * turns);
            }
        }
        for (sin, cos) in sines.iter_mut().zip(cosines) {
            *sin *= self.magnitude;
            *cos *= self.magnitude;
        }
    }
}

/// The turns that each pair makes for each position. Before their factors they are a geometric series.
fn frequencies(rope: &Rope, d: usize) -> ArrayVec<f64, MAX_PAIRS> {
    let factors = &mut [1.0; MAX_PAIRS][..rope.pairs(d)];
    let ratio = TAU * rope.frequency(d, 1);
    if let Some(given) = &rope.factors {
        load(given, &[0], factors);
    }
    let series = successors(Some(rope.frequency(d, 0)), |turns| Some(turns * ratio));
    series.zip(factors).map(|(turns, &mut factor)| turns / f64::from(factor)).collect()
}

#[inline(always)]
fn rotate(row: &mut [f32], sines: &[f32], cosines: &[f32], pairing: Pairing) {
    let angles = sines.iter().zip(cosines);
    let rotate_pair =
        |a: &mut f32, b: &mut f32, (sin, cos): (&f32, &f32)| (*a, *b) = (*a * cos - *b * sin, *a * sin + *b * cos);
    match pairing {
        Pairing::HalfSplit => {
            let (first, second) = row.split_at_mut(sines.len());
            first.iter_mut().zip(second).zip(angles).for_each(|((a, b), angle)| rotate_pair(a, b, angle));
        }
        Pairing::Interleaved => {
            row.as_chunks_mut().0.iter_mut().zip(angles).for_each(|([a, b], angle)| rotate_pair(a, b, angle))
        }
    }
}
