use std::sync::atomic::{AtomicBool, Ordering};

use super::{Entry, Rule, Settings, Sweep};
use crate::Result;
use crate::cpu::Cpu;
use crate::cpu::simd::with_simd;
use crate::kernel::elements::host::{Elements, PIECE, in_pieces};

pub(super) fn sweep(
    cpu: &Cpu,
    Sweep { rule, settings, factor, skip, mut word, .. }: Sweep,
    entries: Vec<Entry>,
) -> Result<()> {
    if skip.is_some_and(|flag| flag.host::<u32>()[0] != 0) {
        return Ok(());
    }
    let mut unused = 0;
    let factor = factor.map_or(1.0, |factor| factor.host::<f32>()[0]);
    let word = word.as_mut().map_or(&mut unused, |word| &mut word.host::<u32>()[0]);
    if rule == Rule::Adam {
        *word = word.saturating_add(1);
    }
    let corrections = settings.log_keep.map(|log| -(*word as f32 * log).exp_m1());
    let isa = cpu.isa;
    let overflowed = AtomicBool::new(false);
    for mut entry in entries {
        let len = entry.len();
        let limit = entry.limit();
        let out = Elements::output(&mut entry.out);
        let input = entry.input.map_or(out, Elements::input);
        let [first, second, copy] = entry.others.each_mut().map(|view| view.as_mut().map(Elements::output));
        let weights = matches!(rule, Rule::Sgd | Rule::Adam).then_some(out);
        in_pieces(cpu, len, &|at, len| {
            let mut values = [[0.0; PIECE]; 4];
            for (from, values) in [weights, Some(input), first, second].iter().zip(&mut values) {
                if let Some(from) = from {
                    from.read(at, 1, &mut values[..len]);
                }
            }
            with_simd!(isa, _ => apply(rule, &settings, factor, corrections, &mut values, len));
            let [w, _, m, v] = values.each_ref().map(|values| &values[..len]);
            if rule == Rule::Unscale && !w.iter().fold(true, |all, value| all & (value.abs() <= limit)) {
                overflowed.store(true, Ordering::Relaxed);
            }
            for (to, values) in [(Some(out), w), (first, m), (second, v), (copy, w)] {
                if let Some(to) = to {
                    // SAFETY: they are outputs, and each piece belongs to one task.
                    unsafe { to.write(at, 1, values) };
                }
            }
        });
    }
    *word |= u32::from(overflowed.into_inner());
    Ok(())
}

#[inline(always)]
fn apply(rule: Rule, s: &Settings, factor: f32, corrections: [f32; 2], values: &mut [[f32; PIECE]; 4], len: usize) {
    let [w, g, m, v] = values;
    let rate = s.rate * factor;
    let w = &mut w[..len];
    let g = &mut g[..len];
    let m = &mut m[..len];
    let v = &mut v[..len];
    if s.decay != 0.0 {
        for i in 0..len {
            g[i] += s.decay * w[i];
        }
    }
    match rule {
        Rule::Copy => w.copy_from_slice(g),
        Rule::Unscale => w.iter_mut().zip(g).for_each(|(w, g)| *w = *g * factor.recip()),
        Rule::Sgd => {
            for i in 0..len {
                m[i] = s.keep[0] * m[i] + g[i];
                w[i] -= rate * m[i];
            }
        }
        Rule::Adam => {
            let stride = rate / corrections[0];
            let boost = corrections[1].sqrt().recip();
            for i in 0..len {
                m[i] = s.keep[0] * m[i] + s.gain[0] * g[i];
                v[i] = s.keep[1] * v[i] + s.gain[1] * g[i] * g[i];
                w[i] = w[i] * (1.0 - rate * s.shrinkage) - stride * m[i] / (v[i].sqrt() * boost + s.epsilon);
            }
        }
    }
}
