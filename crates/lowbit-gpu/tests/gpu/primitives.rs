//! Each device primitive against a plain reference. On a card, these also hold the simulator's reading of the manuals
//! against the hardware.

use half::{bf16, f16};
use lowbit_gpu::{Gpu, Param};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::support::{Run, Tests, templates, tests};

pub const TESTS: Tests<Gpu> = tests![
    lanes_know_their_places,
    shuffles_move_words,
    bit_operations_pick_the_right_bits,
    float_operations_round_once,
    exp2_is_within_two_ulps,
    log2_keeps_22_bits,
    every_16_bit_float_widens_exactly,
    pack2_rounds_to_nearest_even,
    fma2_rounds_once,
    asynchronous_copies_land_batch_by_batch,
    matrix_tiles_are_exact,
    sums_feed_a_product_with_a_transposed_operand,
];

templates!("primitives.cu": APPLY = "Apply");
templates!("tiles.cu": PIPELINE = "Pipeline", TILE = "Tile", CHAINED = "Chained");

type Case = [u32; 3];

/// A 16-bit float type, as the `half` crate sees it.
struct Half {
    name: &'static str,
    widen: fn(u16) -> f32,
    narrow: fn(f32) -> u16,
}

const F16: Half = Half { name: "f16", widen: |x| f16::from_bits(x).to_f32(), narrow: |x| f16::from_f32(x).to_bits() };
const BF16: Half =
    Half { name: "bf16", widen: |x| bf16::from_bits(x).to_f32(), narrow: |x| bf16::from_f32(x).to_bits() };

fn random(len: usize) -> Vec<Case> {
    let mut rng = SmallRng::seed_from_u64(1);
    (0..len).map(|_| rng.random()).collect()
}

fn apply(gpu: &Gpu, op: &'static str, half: &Half, cases: &[Case]) -> Vec<u32> {
    assert!(cases.len().is_multiple_of(128));
    let params = [Param::Name(op), half.name.into()];
    let run = Run { template: &APPLY, params: &params, blocks: cases.len() as u64 / 128, outputs: cases.len() };
    // SAFETY: each thread has a case and an output.
    unsafe { run.on(gpu, cases.as_flattened()) }.unwrap()
}

fn check(gpu: &Gpu, op: &'static str, cases: &[Case], expected: impl Fn(usize, Case) -> u32) {
    for (i, result) in apply(gpu, op, &F16, cases).into_iter().enumerate() {
        assert_eq!(result, expected(i, cases[i]), "{op} in thread {i}, of {:x?}", cases[i]);
    }
}

/// The same bits, or both NaN.
fn assert_same(result: f32, expected: f32, what: &str, case: Case) {
    let same = if expected.is_nan() { result.is_nan() } else { result.to_bits() == expected.to_bits() };
    assert!(same, "{what} of {case:x?} is {result:e}, not {expected:e}");
}

fn lanes_know_their_places(gpu: &Gpu) {
    let (wave, cases) = (gpu.arch().wave as usize, random(384));
    check(gpu, "Op::Indices", &cases, |i, _| (3 << 16 | (i % 128 / wave) << 8 | (i % wave)) as u32);
    check(gpu, "Op::Uniform", &cases, |i, _| (i % 128 / wave + 5) as u32);
    check(gpu, "Op::FromQuarter", &cases, |_, _| 0);
}

fn shuffles_move_words(gpu: &Gpu) {
    let (wave, cases) = (gpu.arch().wave as usize, random(256));
    let run = |i: usize, width: usize| cases[i / width * width..][..width].iter().map(|case| case[0]);
    check(gpu, "Op::Shuffle", &cases, |i, [_, lane, _]| run(i, wave).nth(lane as usize % wave).unwrap());
    check(gpu, "Op::ShuffleXor", &cases, |i, _| cases[i ^ (wave / 2 + 3)][0]);
    check(gpu, "Op::WaveSum", &cases, |i, _| run(i, wave).fold(0, u32::wrapping_add));
    check(gpu, "Op::QuadMax", &cases, |i, _| run(i, 4).max().unwrap());
}

fn bit_operations_pick_the_right_bits(gpu: &Gpu) {
    let cases = random(1024);
    check(gpu, "Op::AndOr", &cases, |_, [a, mask, bits]| (a & mask) | bits);
    check(gpu, "Op::BothHalves", &cases, |_, [a, b, _]| ((a & 0xFFFF) ^ (b >> 16)) * 0x10001);
    check(gpu, "Op::PermuteBytes", &cases, |_, [low, high, selector]| {
        let bytes = [low.to_le_bytes(), high.to_le_bytes()].concat();
        u32::from_le_bytes([0, 4, 8, 12].map(|shift| bytes[(selector >> shift & 7) as usize]))
    });
}

fn float_operations_round_once(gpu: &Gpu) {
    let mut cases = random(4096);
    cases.extend((-64..64).map(|halves| [halves as f32 / 2.0, 1e-40, 1e-41].map(f32::to_bits)));
    let check = |op, expected: fn([f32; 3]) -> f32| {
        for (result, &case) in apply(gpu, op, &F16, &cases).into_iter().zip(&cases) {
            assert_same(f32::from_bits(result), expected(case.map(f32::from_bits)), op, case);
        }
    };
    check("Op::Fma", |[x, y, z]| x.mul_add(y, z));
    check("Op::Sqrt", |[x, ..]| x.abs().sqrt());
    check("Op::RoundEven", |[x, ..]| x.round_ties_even());
}

fn exp2_is_within_two_ulps(gpu: &Gpu) {
    let mut xs: Vec<f32> = (0..1021).map(|i| i as f32 * 0.2471 - 125.9).collect();
    xs.extend([f32::NEG_INFINITY, -127.0, 128.0]);
    let cases: Vec<_> = xs.iter().map(|x| [x.to_bits(), 0, 0]).collect();
    for (result, x) in apply(gpu, "Op::Exp2", &F16, &cases).into_iter().zip(xs) {
        let expected = if x < -126.0 { 0.0 } else { f64::from(x).exp2() as f32 };
        assert!(result.abs_diff(expected.to_bits()) <= if expected.is_normal() { 2 } else { 0 }, "exp2({x})");
    }
}

fn log2_keeps_22_bits(gpu: &Gpu) {
    let xs: Vec<f32> = (0..1023).map(|i| 1.031f32.powi(i - 100)).chain([0.0]).collect();
    let cases: Vec<_> = xs.iter().map(|x| [x.to_bits(), 0, 0]).collect();
    for (result, x) in apply(gpu, "Op::Log2", &F16, &cases).into_iter().zip(xs) {
        let (result, expected) = (f64::from(f32::from_bits(result)), f64::from(x).log2());
        let near = x > 0.0 && (result - expected).abs() <= expected.abs().max(1.0) / f64::from(1 << 22);
        assert!(near || result == expected, "log2({x}) is {result}");
    }
}

fn every_16_bit_float_widens_exactly(gpu: &Gpu) {
    let cases: Vec<_> = (0..1 << 17).map(|i| [(i / 2u32).rotate_left(i % 2 * 16), i, 0]).collect();
    for half in [F16, BF16] {
        for (result, &case) in apply(gpu, "Op::Unpack2", &half, &cases).into_iter().zip(&cases) {
            assert_same(f32::from_bits(result), (half.widen)((case[1] / 2) as u16), half.name, case);
        }
    }
}

fn pack2_rounds_to_nearest_even(gpu: &Gpu) {
    for half in [F16, BF16] {
        // Each value's midpoint with the next, and the floats on either side of it.
        let midpoint = |bits: u16| ((half.widen)(bits) / 2.0 + (half.widen)(bits.wrapping_add(1)) / 2.0).to_bits();
        let near = |mid: u32| [[mid, mid.wrapping_add(1), 0], [mid.wrapping_sub(1), mid, 0]];
        let mut cases: Vec<_> = (0..=u16::MAX).map(midpoint).flat_map(near).chain(random(4096)).collect();
        cases.extend([[0x7FFF_FFFF, 0x7F80_0001, 0], [65520f32.to_bits(), f32::MAX.to_bits(), 0]].repeat(64));
        for (result, &case) in apply(gpu, "Op::Pack2", &half, &cases).into_iter().zip(&cases) {
            for i in 0..2 {
                let expected = (half.narrow)(f32::from_bits(case[i]));
                assert_same((half.widen)((result >> (16 * i)) as u16), (half.widen)(expected), half.name, case);
            }
        }
    }
}

/// a × b + c, rounded once: the neighbours of a rough result are tried by the exact sign of each midpoint's error.
fn exact_fma(half: &Half, [a, b, c]: [u16; 3]) -> f32 {
    let value = |bits| f64::from((half.widen)(bits));
    let (product, addend) = (value(a) * value(b), value(c));
    let rough = (half.narrow)((product + addend) as f32);
    let (large, small) = if product.abs() > addend.abs() { (product, addend) } else { (addend, product) };
    let is_nearer = |other: u16| {
        let beyond_midpoint = (large - value(rough).midpoint(value(other)) + small) * (value(other) - value(rough));
        value(rough).is_finite() && (beyond_midpoint > 0.0 || (beyond_midpoint == 0.0 && other.is_multiple_of(2)))
    };
    (half.widen)([rough.wrapping_sub(1), rough.wrapping_add(1)].into_iter().find(|&x| is_nearer(x)).unwrap_or(rough))
}

fn fma2_rounds_once(gpu: &Gpu) {
    let cases = random(1 << 16);
    let types: &[Half] = if gpu.arch().name.starts_with("sm_") { &[F16, BF16] } else { &[F16] };
    for half in types {
        for (result, &case) in apply(gpu, "Op::Fma2", half, &cases).into_iter().zip(&cases) {
            for shift in [0, 16] {
                let expected = exact_fma(half, case.map(|word| (word >> shift) as u16));
                assert_same((half.widen)((result >> shift) as u16), expected, half.name, case);
            }
        }
    }
}

fn asynchronous_copies_land_batch_by_batch(gpu: &Gpu) {
    let words = Vec::from_iter(1..=3 * 128 * 4);
    // SAFETY: the kernel reads and writes three lines of four words for each thread.
    let copied = unsafe { Run { template: &PIPELINE, params: &[], blocks: 1, outputs: words.len() }.on(gpu, &words) };
    let expected = words.iter().enumerate().map(|(i, &word)| if (i / 4).is_multiple_of(5) { 0 } else { word });
    assert_eq!(copied, Ok(expected.collect()));
}

/// Whether the tile kernel multiplies small integers exactly: as `half`, or as bytes.
fn tile_is_right(gpu: &Gpu, half: Option<Half>, wrong_layout: bool) -> bool {
    let depth = if half.is_some() { 32 } else { 64 };
    let values: Vec<i8> = random(32 * depth).iter().map(|case| case[0] as i8).collect();
    let bytes: Vec<u8> = match &half {
        Some(half) => values.iter().flat_map(|&value| (half.narrow)(value.into()).to_le_bytes()).collect(),
        None => bytemuck::cast_slice(&values).to_vec(),
    };
    let (element, sum) = half.map_or(("i8", "i32"), |half| (half.name, "f32"));
    let run =
        Run { template: &TILE, params: &[element.into(), sum.into(), wrong_layout.into()], blocks: 1, outputs: 256 };
    // SAFETY: the kernel reads 32 lines of 64 bytes, and writes 256 floats.
    let sums = unsafe { run.on(gpu, &bytemuck::pod_collect_to_vec(&bytes)) }.unwrap();

    let line = |index: usize| values[index * depth..][..depth].iter().map(|&value| i32::from(value));
    let dot = |i: usize| line(i / 16).zip(line(16 + i % 16)).map(|(a, b)| a * b).sum::<i32>();
    (0..256).all(|i| f32::from_bits(sums[i]) == (1 + dot(i)) as f32)
}

fn matrix_tiles_are_exact(gpu: &Gpu) {
    for half in [Some(F16), Some(BF16), None] {
        assert!(tile_is_right(gpu, half, false));
    }
    assert!(!tile_is_right(gpu, Some(BF16), true), "a wrong layout went unnoticed");
}

fn sums_feed_a_product_with_a_transposed_operand(gpu: &Gpu) {
    let values: Vec<f32> = random(512).iter().map(|case| f32::from(case[0] as i8)).collect();
    let run = Run { template: &CHAINED, params: &[], blocks: 1, outputs: 256 };
    // SAFETY: the kernel reads 512 floats and writes 256.
    let sums = unsafe { run.on(gpu, bytemuck::cast_slice(&values)) }.unwrap();
    let dot = |i: usize| (0..16).map(|k| values[i / 16 * 16 + k] * values[256 + k * 16 + i % 16]).sum::<f32>();
    assert_eq!(Vec::from_iter(sums.into_iter().map(f32::from_bits)), Vec::from_iter((0..256).map(dot)));
}
