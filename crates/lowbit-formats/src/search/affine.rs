//! Searches for `scale · code − offset`, with codes of `BITS` unsigned bits.
//!
//! Each trial lays the codes over the group's range with another margin at either end, rounds the values, and fits a
//! line to those codes by least squares.

use super::{Best, Block, Target, inverse, round_scale, round_scale_up, round_within};

/// How far the least and the greatest value lie outside the codes, in steps.
const MARGINS: [(f32, f32); 10] = [
    (0.0, 0.0),
    (0.3, 0.3),
    (0.0, 0.4),
    (0.4, 0.0),
    (-0.3, 0.15),
    (0.15, -0.3),
    (-0.3, -0.3),
    (0.7, 0.35),
    (0.35, 0.7),
    (-0.3, 0.6),
];

#[derive(Clone, Copy, Default)]
struct Line<const BITS: u32> {
    scale: f32,
    offset: f32,
}

impl<const BITS: u32> Line<BITS> {
    const TOP: f32 = ((1 << BITS) - 1) as f32;

    /// The code of a value.
    #[inline(always)]
    fn coder(self) -> impl Fn(f32) -> f32 {
        let to_code = inverse(self.scale);
        move |value| round_within((value + self.offset) * to_code, 0.0, Self::TOP)
    }

    #[inline(always)]
    fn error(self, group: Target) -> f32 {
        let code = self.coder();
        group.sums(|value| [(value + self.offset - self.scale * code(value)).powi(2)])[0]
    }

    /// The best line through this line's codes whose offset is at least `least_offset`, and its error.
    #[inline(always)]
    fn refit(self, group: Target, weight: f32, least_offset: f32) -> (f32, Self) {
        let code = self.coder();
        let [lost_lost, lost_code, lost, code_code, codes] = group.sums(|value| {
            let code = code(value);
            let lost = value + self.offset - self.scale * code;
            [lost * lost, lost * code, lost, code * code, code]
        });
        let spread = weight * code_code - codes * codes;
        // Where all codes are equal, any slope fits and the determinant is rounding noise.
        let free =
            if spread > 1e-4 * weight * code_code { (code_code * lost - codes * lost_code) / spread } else { 0.0 };
        let rise = free.min(self.offset - least_offset);
        let slope = (lost_code - rise * codes) * inverse(code_code);
        let error = lost_lost - slope * (lost_code - rise * codes) - rise * (2.0 * lost - rise * weight);
        (error.abs(), Self { scale: self.scale + slope, offset: self.offset - rise })
    }

    #[inline(always)]
    fn fit(group: Target, least_offset: f32) -> Self {
        let [weight] = group.sums(|_| [1.0]);
        let (low, high) = group.range();
        let low = low.min(-least_offset);
        let mut best = Best::or(Self { scale: (high - low) / Self::TOP, offset: -low });
        for (below, above) in MARGINS {
            let scale = (high - low) / (Self::TOP + below + above);
            let (error, line) = Self { scale, offset: -low - below * scale }.refit(group, weight, least_offset);
            best.offer(error, line);
        }
        let (error, line) = best.choice.refit(group, weight, least_offset);
        best.offer(error, line);
        best.choice
    }
}

/// A block with one f16 scale and offset.
#[inline(always)]
pub(crate) fn one_scale<const BITS: u32>(target: Target, block: &mut Block) {
    let line = Line::<BITS>::fit(target, f32::NEG_INFINITY);
    (block.scale, block.offset) = (round_scale_up(line.scale), round_scale(line.offset));
    target.write_codes(&mut block.codes, Line::<BITS> { scale: block.scale, offset: block.offset }.coder());
}

/// A block whose groups of `LEN` have a scale and an offset of `0..=limit` steps.
#[inline(always)]
pub(crate) fn stepped<const BITS: u32, const LEN: usize>(target: Target, limit: f32, block: &mut Block) {
    let mut lines = [Line::<BITS>::default(); 16];
    for (line, group) in lines.iter_mut().zip(target.groups(LEN)) {
        *line = Line::fit(group, 0.0);
    }
    let unit = |part: fn(&Line<BITS>) -> f32| round_scale_up(lines.iter().map(part).fold(0.0, f32::max) / limit);
    let (scale, offset) = (unit(|line| line.scale), unit(|line| line.offset));
    let line = |(s, o): (f32, f32)| Line::<BITS> { scale: scale * s, offset: offset * o };
    (block.scale, block.offset) = (scale, offset);
    for (j, group) in target.groups(LEN).enumerate() {
        let mut best = Best::or((0.0, 0.0));
        for nudge in [-0.5, 0.5] {
            // Rounding the scale tilts the line; the offset follows, so that it pivots about the middle code.
            let s = round_within(lines[j].scale * inverse(scale) + nudge, 0.0, limit);
            let centred = lines[j].offset + (s * scale - lines[j].scale) * 0.5 * Line::<BITS>::TOP;
            for nudge in [-0.5, 0.5] {
                let steps = (s, round_within(centred * inverse(offset) + nudge, 0.0, limit));
                best.offer(line(steps).error(group), steps);
            }
        }
        (block.scale_steps[j], block.offset_steps[j]) = (best.choice.0 as i8, best.choice.1 as i8);
        group.write_codes(&mut block.codes[j * LEN..], line(best.choice).coder());
    }
}

/// A block with one f16 scale, and an offset that is a whole number of steps of it.
#[inline(always)]
pub(crate) fn zero_point<const BITS: u32>(target: Target, block: &mut Block) {
    let top = Line::<BITS>::TOP;
    let (low, high) = target.range();
    let low = low.min(0.0);
    let high = high.max(0.0);
    let line = |scale: f32, zero: f32| Line::<BITS> { scale, offset: scale * zero };
    let mut best = Best::or(((high - low) / top, round_within(-low * inverse((high - low) / top), 0.0, top)));
    for margins in [0.0, 0.6, 1.2, 2.0] {
        let scale = (high - low) / (top + margins);
        for nudge in [-0.49, 0.49] {
            let zero = round_within(-low * inverse(scale) - margins / 2.0 + nudge, 0.0, top);
            let code = line(scale, zero).coder();
            let [lost_lost, lost_steps, steps_steps] = target.sums(|value| {
                let steps = code(value) - zero;
                let lost = value - scale * steps;
                [lost * lost, lost * steps, steps * steps]
            });
            let slope = lost_steps * inverse(steps_steps);
            best.offer((lost_lost - slope * lost_steps).abs(), (scale + slope, zero));
        }
    }
    let scale = round_scale_up(best.choice.0);
    let zero = best.choice.1;
    (block.scale, block.offset_steps[0]) = (scale, zero as u8 as i8);
    target.write_codes(&mut block.codes, line(scale, zero).coder());
}
