//! The simulator honours the arguments of AMD's builtins.

use lowbit_gpu::{Gpu, Result};

use crate::mistakes::assert_caught;
use crate::support::{Run, Tests, templates, tests};

pub const TESTS: Tests<Gpu> = tests![each_operand_has_its_own_sign, sums_clamp_or_wrap, unequal_halves_are_caught];

templates!("builtins.cu": BUILTINS = "Builtins");

/// `start` + 16 and + 4 products of the bytes 0xFE and 0xFD.
fn dots(gpu: &Gpu, signed: [bool; 2], clamp: bool, start: i32, skew: u32) -> Result<Vec<i32>> {
    let inputs = [signed[0].into(), signed[1].into(), clamp.into(), start as u32, skew];
    // SAFETY: the kernel reads five words and writes two.
    unsafe { Run { template: &BUILTINS, params: &[], blocks: 1, outputs: 2 }.on(gpu, &inputs) }.map(bytemuck::cast_vec)
}

fn each_operand_has_its_own_sign(gpu: &Gpu) {
    for (signed, product) in [([true; 2], 6), ([true, false], -506), ([false, true], -762), ([false; 2], 254 * 253)] {
        assert_eq!(dots(gpu, signed, false, 1, 0), Ok(vec![1 + 16 * product, 1 + 4 * product]));
    }
}

fn sums_clamp_or_wrap(gpu: &Gpu) {
    assert_eq!(dots(gpu, [true; 2], true, i32::MAX, 0), Ok(vec![i32::MAX; 2]));
    assert_eq!(dots(gpu, [true, false], true, i32::MIN, 0), Ok(vec![i32::MIN; 2]));
    assert_eq!(dots(gpu, [true; 2], false, i32::MAX, 0), Ok(vec![i32::MIN + 95, i32::MIN + 23]));
}

fn unequal_halves_are_caught(gpu: &Gpu) {
    assert_caught(dots(gpu, [true; 2], false, 0, 1), "the same operands in both halves");
}
