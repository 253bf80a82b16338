//! A task takes rows of the output. It converts each row of the input that one needs, and goes along both.

use std::ops::Range;

use super::{Filter, Part, Scale};
use crate::cpu::Cpu;
use crate::kernel::elements::host::{Compute, Elements, TASK, in_compute_type};
use crate::{DType, Result, ViewMut};

/// The pixels for a place along one dimension, and the weight of a second one in an interpolation.
fn span(
    filter: Filter,
    Scale { stride, origin, unit, taps, ratio }: Scale,
    len: usize,
    place: usize,
) -> (Range<usize>, f64) {
    let start = (place * stride) as isize + origin;
    let first = start.max(0) as usize / unit;
    let rest = start.max(0) as usize % unit;
    let first = if ratio == 0.0 { first } else { (place as f32 * ratio) as usize }.min(len - 1);
    match filter {
        Filter::Max | Filter::Average => (first..len.min((start + taps as isize) as usize), 0.0),
        Filter::Bilinear if rest > 0 && first + 1 < len => (first..first + 2, rest as f64 / unit as f64),
        _ => (first..first + 1, 0.0),
    }
}

pub(super) fn run(cpu: &Cpu, filter: Filter, compute: DType, part: &Part, out: &mut ViewMut) -> Result<()> {
    let out = out.view_mut().narrow(1, part.first_channel..part.first_channel + part.x.shape()[1])?;
    in_compute_type!(compute, run_in(cpu, filter, part, out))
}

fn run_in<C: Compute>(cpu: &Cpu, filter: Filter, &Part { x, scales, .. }: &Part, mut out: ViewMut) -> Result<()> {
    let four = |of: &[usize]| [of[0], of[1], of[2], of[3]];
    let [[images, channels, height, width], to, [.., rows, len], from] =
        [out.shape(), out.strides(), x.shape(), x.strides()].map(four);
    let x = Elements::input(x);
    let out = Elements::output(&mut out);
    let count = images * channels * height;
    let spans = Vec::from_iter((0..width).map(|place| span(filter, scales[1], len, place)));
    let share = cpu.share(count, TASK / width.max(len));
    let area = (scales[0].taps * scales[1].taps) as f64;
    let greater = |a: C, &b: &C| if b > a || b.is_nan() { b } else { a };
    cpu.run_chunks(&mut cpu.scratch::<C>(count.div_ceil(share) * (len + width))?, len + width, |task, room| {
        let (line, results) = room.split_at_mut(len);
        for row in task * share..count.min((task + 1) * share) {
            let image = row / height / channels;
            let channel = row / height % channels;
            let place = row % height;
            let (sources, lower) = span(filter, scales[0], rows, place);
            for (i, source) in sources.enumerate() {
                x.read(image * from[0] + channel * from[1] + source * from[2], from[3], line);
                for (result, (pixels, right)) in results.iter_mut().zip(&spans) {
                    let pixels = &line[pixels.clone()];
                    let value = match filter {
                        Filter::Max | Filter::Nearest => pixels[1..].iter().fold(pixels[0], greater),
                        Filter::Average => C::from_f64(pixels.iter().map(|pixel| pixel.to_f64()).sum::<f64>() / area),
                        Filter::Bilinear => {
                            let second = pixels.get(1).map_or(-0.0, |pixel| pixel.to_f64() * right);
                            C::from_f64(
                                (pixels[0].to_f64() * (1.0 - right) + second)
                                    * if i == 0 { 1.0 - lower } else { lower },
                            )
                        }
                    };
                    *result = match filter {
                        _ if i == 0 => value,
                        Filter::Max => greater(*result, &value),
                        _ => result.plus(value),
                    };
                }
            }
            // SAFETY: it is an output, and each row belongs to one task.
            unsafe { out.write(image * to[0] + channel * to[1] + place * to[2], to[3], results) };
        }
    });
    Ok(())
}
