//! A task reduces a fixed stretch of some results' elements, and the stretches are then joined in order. So no result
//! depends on the number of threads. Floats are reduced in f64.

use bytemuck::cast_slice_mut;

use super::{Call, Reduce};
use crate::cpu::Cpu;
use crate::kernel::elements::host::{Compute, Elements, PIECE, TASK};
use crate::{DType, Result};

/// Independent accumulators, so that the compiler can keep them in vectors.
const LANES: usize = 16;

pub(super) fn run(cpu: &Cpu, call: Call) -> Result<()> {
    match call.reduce.compute_type(call.x.dtype(), call.out.dtype()) {
        DType::I64 => run_in(cpu, call, i64::MIN, |x| !x, i64::wrapping_abs),
        _ => run_in(cpu, call, f64::NEG_INFINITY, |x| -x, f64::abs),
    }
}

/// `reverse` turns the order round, so that the least is found as the greatest.
fn run_in<C: Compute>(
    cpu: &Cpu,
    Call { reduce, x, mut out, kept, over }: Call,
    least: C,
    reverse: impl Fn(C) -> C + Sync,
    abs: impl Fn(C) -> C + Sync,
) -> Result<()> {
    let x = Elements::input(x);
    let out = Elements::output(&mut out);
    let results = kept.count();
    let len = over.count();
    let prepare = |values: &mut [C]| match reduce {
        Reduce::Min | Reduce::ArgMin => values.iter_mut().for_each(|value| *value = reverse(*value)),
        Reduce::AbsMax => values.iter_mut().for_each(|value| *value = abs(*value)),
        _ => {}
    };
    // Whether a piece holds one element of many results, rather than many elements of one.
    let across = len < LANES || kept.row_len() >= LANES && kept.steps()[0] < over.steps()[0];
    let stretch = if across { PIECE } else { 4 * TASK };
    let group = if across { PIECE } else { (TASK / len).clamp(1, PIECE) }.min(results);
    let stretches = len.div_ceil(stretch).max(1);
    let start = if reduce.adds() { C::default() } else { least };
    let sources = kept.of([0]);
    let targets = kept.of([1]);
    let groups = results.div_ceil(group);

    let part = |first: usize, from: usize, best: &mut [C], places: &mut [i64]| {
        let mut values = [C::default(); PIECE];
        let end = len.min(from + stretch);
        best.fill(start);
        places.fill(from as i64);
        if across {
            for index in from..end {
                let values = &mut values[..best.len()];
                let [offset] = over.locate(index);
                let runs = sources.runs(first..first + values.len());
                runs.for_each(|([at], part)| x.read(at + offset, sources.steps()[0], &mut values[part]));
                prepare(values);
                join(reduce, best, places, values, |_| index as i64);
            }
            return;
        }
        for (result, (best, place)) in best.chunks_mut(1).zip(places.chunks_mut(1)).enumerate() {
            let [offset] = sources.locate(first + result);
            for index in (from..end).step_by(PIECE) {
                let values = &mut values[..PIECE.min(end - index)];
                let runs = over.runs(index..index + values.len());
                runs.for_each(|([at], part)| x.read(at + offset, over.steps()[0], &mut values[part]));
                prepare(values);
                let total = if reduce.adds() { fold(values, start, C::plus) } else { fold(values, start, greater) };
                let find = |_| index + values.iter().take_while(|&&value| beats(total, value)).count();
                join(reduce, best, place, &[total], |i| find(i) as i64);
            }
        }
    };
    let finish = |first: usize, best: &mut [C], places: &[i64]| {
        match reduce {
            Reduce::Mean => best.iter_mut().for_each(|sum| *sum = C::from_f64(sum.to_f64() / len as f64)),
            _ => prepare(best),
        }
        // SAFETY: it is an output, and each group belongs to one task.
        unsafe {
            match reduce.gives_places() {
                true => out.write_along(&targets, first, places),
                false => out.write_along(&targets, first, best),
            }
        }
    };

    // For each group and stretch, its values and then their places.
    let mut partial = cpu.scratch::<i64>(if stretches > 1 { groups * stretches * 2 * group } else { 0 })?;
    cpu.run_chunks(&mut partial, 2 * group, |task, partial| {
        let (best, places) = partial.split_at_mut(group);
        let first = task / stretches * group;
        let count = group.min(results - first);
        part(first, task % stretches * stretch, cast_slice_mut(&mut best[..count]), &mut places[..count]);
    });
    let partial = &*partial;
    cpu.run(groups, |index| {
        let first = index * group;
        let mut best = [start; PIECE];
        let mut places = [0; PIECE];
        let count = group.min(results - first);
        let best = &mut best[..count];
        let places = &mut places[..count];
        if stretches == 1 {
            part(first, 0, best, places);
        }
        for other in partial.chunks(2 * group).skip(index * stretches).take(stretches) {
            join(reduce, best, places, bytemuck::cast_slice(other), |i| other[group + i]);
        }
        finish(first, best, places);
    });
    Ok(())
}

#[inline(always)]
fn beats<C: Compute>(new: C, old: C) -> bool {
    new > old || new.is_nan() && !old.is_nan()
}

#[inline(always)]
fn greater<C: Compute>(a: C, b: C) -> C {
    if (b > a) | b.is_nan() { b } else { a }
}

/// Takes a later value into each result. `place` is asked only for one that wins.
#[inline(always)]
fn join<C: Compute>(reduce: Reduce, best: &mut [C], places: &mut [i64], values: &[C], place: impl Fn(usize) -> i64) {
    let pairs = best.iter_mut().zip(values);
    if reduce.adds() {
        pairs.for_each(|(sum, &value)| *sum = sum.plus(value));
    } else if reduce.gives_places() {
        for (i, (best, &value)) in pairs.enumerate().filter(|(_, (best, value))| beats(**value, **best)) {
            (*best, places[i]) = (value, place(i));
        }
    } else {
        pairs.for_each(|(best, &value)| *best = greater(*best, value));
    }
}

#[inline(always)]
fn fold<C: Copy>(values: &[C], start: C, combine: impl Fn(C, C) -> C) -> C {
    let (chunks, rest) = values.as_chunks::<LANES>();
    let mut lanes = [start; LANES];
    for chunk in chunks {
        (0..LANES).for_each(|i| lanes[i] = combine(lanes[i], chunk[i]));
    }
    lanes.iter().chain(rest).fold(start, |total, &value| combine(total, value))
}
