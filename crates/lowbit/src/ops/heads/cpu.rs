use std::f64::consts::TAU;

use super::{Pass, step};
use crate::Result;
use crate::cpu::Cpu;
use crate::cpu::rows::{load, store, vector};
use crate::error::Fault;
use crate::ops::norm::cpu::RowNorm;

pub(super) fn run(cpu: &Cpu, pass: Pass) -> Result<()> {
    let (position_limit, Pass { parts, tokens, d, rope, position, slots, limit }) = (pass.position_limit(), pass);
    let (mut frequencies, mut steps) = (Vec::new(), [0; 2]);
    if let Some(rope) = rope.filter(|rope| rope.pairs(d) > 0) {
        let factors = rope.factors.map_or_else(|| vec![1.0; rope.pairs(d)], vector);
        frequencies.extend(factors.iter().enumerate().map(|(i, &factor)| rope.frequency(d, i) / f64::from(factor)));
        steps = rope.pairing.steps(factors.len());
    }
    let norms: Vec<_> = parts.iter().map(|part| part.norm.as_ref().map(RowNorm::new)).collect();
    let (mut row, mut angles) = (vec![0.0; d], Vec::new());
    for token in 0..tokens {
        let [position, slot] = [position, slots.unwrap_or(position)].map(|given| given.of(token) + token * step(given));
        if position >= position_limit || slot >= limit {
            cpu.report(if position >= position_limit { Fault::Position } else { Fault::Slot });
            continue;
        }
        angles.clear();
        angles.extend(frequencies.iter().map(|turns| (TAU * (position as f64 * turns).fract()).sin_cos()));
        for (part, norm) in parts.iter_mut().zip(&norms) {
            let lines = part.out.shape()[1];
            let [page, line] = if part.cached { [slot / lines, slot % lines] } else { [0, token] };
            for head in 0..part.out.shape()[2] {
                load(&part.x.unwrap_or(part.out.view()), &[0, token, head, 0], &mut row);
                if let Some(norm) = norm {
                    norm.apply(&mut row);
                }
                if part.rotated {
                    rotate(&mut row, &angles, steps);
                }
                store(&mut part.out, &[page, line, head, 0], &row);
            }
        }
    }
    Ok(())
}

fn rotate(row: &mut [f32], angles: &[(f64, f64)], [next, partner]: [usize; 2]) {
    for (pair, &(sin, cos)) in angles.iter().enumerate() {
        let (at, sin, cos) = (pair * next, sin as f32, cos as f32);
        let (a, b) = (row[at], row[at + partner]);
        (row[at], row[at + partner]) = (a * cos - b * sin, a * sin + b * cos);
    }
}
