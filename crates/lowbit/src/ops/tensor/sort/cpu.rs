//! An entry is a value's rank above its place, so that all differ and any sort of them is stable.

use super::{Call, Size};
use crate::cpu::Cpu;
use crate::kernel::elements::host::{Elements, PIECE, TASK};

const SIGN: u64 = 1 << 63;

fn share(cpu: &Cpu, rows: usize, len: usize) -> usize {
    cpu.share(rows, TASK / len / 8)
}

/// The entries that a sort works in.
pub(in crate::ops) fn room(cpu: &Cpu, Size { rows, len, .. }: Size) -> usize {
    rows.div_ceil(share(cpu, rows, len)) * len
}

fn rank(value: f64) -> u64 {
    match value {
        _ if value.is_nan() => u64::MAX,
        ..0.0 => SIGN - value.abs().to_bits(),
        _ => SIGN + value.abs().to_bits(),
    }
}

pub(in crate::ops) fn run(
    cpu: &Cpu,
    Call { descending, x, mut places, rows, steps, len, kept }: Call,
    room: &mut [u128],
) {
    let whole = x.dtype().is_integer();
    let flip = if descending { u64::MAX } else { 0 };
    let x = Elements::input(x);
    let places = Elements::output(&mut places);
    let share = share(cpu, rows.count(), len);
    cpu.run_chunks(room, len, |task, entries| {
        let mut reals = [0f64; PIECE];
        let mut integers = [0i64; PIECE];
        for [from, to] in (task * share..rows.count().min((task + 1) * share)).map(|row| rows.locate(row)) {
            for (first, entries) in (0..).step_by(PIECE).zip(entries.chunks_mut(PIECE)) {
                match whole {
                    true => x.read(from + first * steps[0], steps[0], &mut integers[..entries.len()]),
                    false => x.read(from + first * steps[0], steps[0], &mut reals[..entries.len()]),
                }
                for (i, entry) in entries.iter_mut().enumerate() {
                    let rank = if whole { integers[i] as u64 ^ SIGN } else { rank(reals[i]) };
                    *entry = u128::from(rank ^ flip) << 64 | (first + i) as u128;
                }
            }
            entries.select_nth_unstable(kept - 1).0.sort_unstable();
            for (first, entries) in (0..).step_by(PIECE).zip(entries[..kept].chunks(PIECE)) {
                integers.iter_mut().zip(entries).for_each(|(place, &entry)| *place = entry as i64);
                // SAFETY: it is an output, and each row belongs to one task.
                unsafe { places.write(to + first * steps[1], steps[1], &integers[..entries.len()]) };
            }
        }
    });
}
