//! Each device primitive against a plain reference. On a GPU, these also hold the simulator's reading of the manuals
//! against the hardware.

use half::{bf16, f16};
use lowbit_gpu::Gpu;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::support::{Run, Tests, templates, tests};

pub const TESTS: Tests<Gpu> = tests![
    lanes_know_their_places,
    shuffles_move_words,
    bit_operations_pick_the_right_bits,
    float_operations_round_once,
    a_reciprocal_is_within_one_ulp,
    exp2_is_within_two_ulps,
    log2_keeps_22_bits,
    every_16_bit_float_widens_exactly,
    pack2_rounds_to_nearest_even,
    fma2_rounds_once,
    dot_products_are_exact,
    asynchronous_copies_land_batch_by_batch,
    matrix_tiles_are_exact,
    fp8_is_read_in_the_gpus_own_dialect,
    sums_feed_a_product_with_a_transposed_operand,
];
/// For a GPU of NVIDIA's that multiplies fp8.
pub const FP8_TESTS: Tests<Gpu> = tests![pack_fp8_rounds_to_nearest_even];
/// For a GPU that multiplies MXFP4.
pub const MXFP4_TESTS: Tests<Gpu> = tests![mxfp4_is_rounded_and_scaled];

templates!("primitives.cu": APPLY = "Apply");
templates!("tiles.cu": PIPELINE = "Pipeline", TILE = "Tile", CHAINED = "Chained", SCALED = "Scaled");

type Case = [u32; 3];

/// `Op` in primitives.cu.
#[derive(Clone, Copy, Debug)]
enum Op {
    Indices,
    Shuffle,
    ShuffleXor,
    Uniform,
    AnyLane,
    WaveSum,
    QuadMax,
    FromQuarter,
    PermuteBytes,
    LookUp,
    SpreadSigns,
    AndOr,
    SelectBits,
    BothHalves,
    Fma,
    Sqrt,
    RootResidue,
    Larger,
    RoundEven,
    Reciprocal,
    Exp2,
    Log2,
    Unpack2,
    Pack2,
    PackFp8,
    Fma2,
    Dot4,
    DotQuads,
}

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

fn apply(gpu: &Gpu, op: Op, half: &Half, cases: &[Case]) -> Vec<u32> {
    assert!(cases.len().is_multiple_of(128));
    let inputs = [&[op as u32, (half.name == "bf16").into()], cases.as_flattened()].concat();
    let run = Run { template: &APPLY, params: &[], blocks: cases.len() as u64 / 128, outputs: cases.len() };
    // SAFETY: each thread has a case and an output.
    unsafe { run.on(gpu, &inputs) }.unwrap()
}

fn check(gpu: &Gpu, op: Op, cases: &[Case], expected: impl Fn(usize, Case) -> u32) {
    for (i, result) in apply(gpu, op, &F16, cases).into_iter().enumerate() {
        assert_eq!(result, expected(i, cases[i]), "{op:?} in thread {i}, of {:x?}", cases[i]);
    }
}

/// The same bits, or both NaN.
fn assert_same(result: f32, expected: f32, what: &str, case: Case) {
    let same = if expected.is_nan() { result.is_nan() } else { result.to_bits() == expected.to_bits() };
    assert!(same, "{what} of {case:x?} is {result:e}, not {expected:e}");
}

fn lanes_know_their_places(gpu: &Gpu) {
    let wave = gpu.arch().wave as usize;
    let cases = random(384);
    check(gpu, Op::Indices, &cases, |i, _| (3 << 16 | (i % 128 / wave) << 8 | (i % wave)) as u32);
    check(gpu, Op::Uniform, &cases, |i, _| (i % 128 / wave + 5) as u32);
    check(gpu, Op::AnyLane, &cases, |i, _| (i % 128 / wave == 95 / wave).into());
    check(gpu, Op::FromQuarter, &cases, |_, _| 0);
}

fn shuffles_move_words(gpu: &Gpu) {
    let wave = gpu.arch().wave as usize;
    let cases = random(256);
    let run = |i: usize, width: usize| cases[i / width * width..][..width].iter().map(|case| case[0]);
    check(gpu, Op::Shuffle, &cases, |i, [_, lane, _]| run(i, wave).nth(lane as usize % wave).unwrap());
    check(gpu, Op::ShuffleXor, &cases, |i, _| cases[i ^ (wave / 2 + 3)][0]);
    check(gpu, Op::WaveSum, &cases, |i, _| run(i, wave).fold(0, u32::wrapping_add));
    check(gpu, Op::QuadMax, &cases, |i, _| run(i, 4).max().unwrap());
}

fn bit_operations_pick_the_right_bits(gpu: &Gpu) {
    let cases = random(1024);
    check(gpu, Op::AndOr, &cases, |_, [a, mask, bits]| (a & mask) | bits);
    check(gpu, Op::SelectBits, &cases, |_, [mask, a, b]| (a & mask) | (b & !mask));
    check(gpu, Op::BothHalves, &cases, |_, [a, b, _]| ((a & 0xFFFF) ^ (b >> 16)) * 0x10001);
    check(gpu, Op::SpreadSigns, &cases, |_, [a, ..]| u32::from_le_bytes(a.to_le_bytes().map(|byte| byte / 128 * 255)));
    check(gpu, Op::PermuteBytes, &cases, |_, [low, high, selector]| {
        let bytes = [low.to_le_bytes(), high.to_le_bytes()].concat();
        u32::from_le_bytes([0, 4, 8, 12].map(|shift| bytes[(selector >> shift & 7) as usize]))
    });
    check(gpu, Op::LookUp, &cases, |_, [a, b, nibbles]| {
        let table = [a | 0x80808080, b | 0x80808080, (a & 0x7F7F7F7F) + 0x01010101, 0x80017F02].map(u32::to_le_bytes);
        let named = |nibbles: u32| [0, 4, 8, 12].map(|shift| table.as_flattened()[(nibbles >> shift & 15) as usize]);
        u32::from_le_bytes(named(nibbles)) ^ u32::from_le_bytes(named(nibbles >> 16 ^ 0x8888))
    });
}

fn float_operations_round_once(gpu: &Gpu) {
    let mut cases = random(4096);
    cases.extend((-64..64).map(|halves| [halves as f32 / 2.0, 1e-40, 1e-41].map(f32::to_bits)));
    let check = |op, expected: fn([f32; 3]) -> f32| {
        for (result, &case) in apply(gpu, op, &F16, &cases).into_iter().zip(&cases) {
            assert_same(f32::from_bits(result), expected(case.map(f32::from_bits)), &format!("{op:?}"), case);
        }
    };
    check(Op::Fma, |[x, y, z]| x.mul_add(y, z));
    check(Op::Sqrt, |[x, ..]| x.abs().sqrt());
    // It depends on the last bit of an f64 root, and on the product not being rounded.
    check(Op::RootResidue, |[x, ..]| {
        let x = f64::from(x.abs());
        x.sqrt().mul_add(-x.sqrt(), x) as f32
    });
    check(Op::Larger, |[x, y, _]| (x * 2.0).max(y * 2.0));
    check(Op::RoundEven, |[x, ..]| x.round_ties_even());
}

fn a_reciprocal_is_within_one_ulp(gpu: &Gpu) {
    let xs: Vec<f32> = (0..1022).map(|i| (-1.17f32).powi(i - 511)).chain([f32::MAX, f32::INFINITY]).collect();
    let cases: Vec<_> = xs.iter().map(|x| [x.to_bits(), 0, 0]).collect();
    for (result, x) in apply(gpu, Op::Reciprocal, &F16, &cases).into_iter().zip(xs) {
        let expected = if x.recip().is_normal() { x.recip() } else { 0.0 };
        assert!(result.abs_diff(expected.to_bits()) <= expected.is_normal().into(), "1 / {x}");
    }
}

fn exp2_is_within_two_ulps(gpu: &Gpu) {
    let mut xs: Vec<f32> = (0..1021).map(|i| i as f32 * 0.2471 - 125.9).collect();
    xs.extend([f32::NEG_INFINITY, -127.0, 128.0]);
    let cases: Vec<_> = xs.iter().map(|x| [x.to_bits(), 0, 0]).collect();
    for (result, x) in apply(gpu, Op::Exp2, &F16, &cases).into_iter().zip(xs) {
        let expected = if x < -126.0 { 0.0 } else { f64::from(x).exp2() as f32 };
        assert!(result.abs_diff(expected.to_bits()) <= if expected.is_normal() { 2 } else { 0 }, "exp2({x})");
    }
}

fn log2_keeps_22_bits(gpu: &Gpu) {
    let xs: Vec<f32> = (0..1023).map(|i| 1.031f32.powi(i - 100)).chain([0.0]).collect();
    let cases: Vec<_> = xs.iter().map(|x| [x.to_bits(), 0, 0]).collect();
    for (result, x) in apply(gpu, Op::Log2, &F16, &cases).into_iter().zip(xs) {
        let (result, expected) = (f64::from(f32::from_bits(result)), f64::from(x).log2());
        let near = x > 0.0 && (result - expected).abs() <= expected.abs().max(1.0) / f64::from(1 << 22);
        assert!(near || result == expected, "log2({x}) is {result}");
    }
}

fn every_16_bit_float_widens_exactly(gpu: &Gpu) {
    let cases: Vec<_> = (0..1 << 17).map(|i| [(i / 2u32).rotate_left(i % 2 * 16), i, 0]).collect();
    for half in [F16, BF16] {
        for (result, &case) in apply(gpu, Op::Unpack2, &half, &cases).into_iter().zip(&cases) {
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
        for (result, &case) in apply(gpu, Op::Pack2, &half, &cases).into_iter().zip(&cases) {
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

/// The value of a code without its sign, with OCP's bias and no code set aside for NaN.
fn e4m3(code: u32) -> f32 {
    (if code < 8 { code } else { (8 + code % 8) << (code / 8 - 1) }) as f32 / 512.0
}

/// Each magnitude, the tie above it, and the number just past that tie. The last two of the largest saturate.
fn pack_fp8_rounds_to_nearest_even(gpu: &Gpu) {
    let tie = |code| (e4m3(code) + e4m3(code + 1)) / 2.0;
    let cases = Vec::from_iter((0..128).map(|code| [e4m3(code), tie(code), tie(code).next_up()].map(f32::to_bits)));
    check(gpu, Op::PackFp8, &cases, |code, _| {
        let [own, even, next] = [code, code + code % 2, code + 1].map(|code| code.min(126) as u8);
        u32::from_le_bytes([own, even, next, own | 0x80])
    });
}

fn fma2_rounds_once(gpu: &Gpu) {
    let cases = random(1 << 16);
    let types: &[Half] = match gpu.arch().name {
        "sm_61" => &[],
        "sm_60" | "sm_70" | "sm_75" => &[F16],
        name if name.starts_with("gfx") => &[F16],
        _ => &[F16, BF16],
    };
    for half in [F16, BF16].iter().filter(|half| types.iter().all(|has| has.name != half.name)) {
        assert_eq!(
            apply(gpu, Op::Fma2, half, &cases[..128]),
            [0; 128],
            "fma2<{}> exists, and is not tested",
            half.name
        );
    }
    for half in types {
        for (result, &case) in apply(gpu, Op::Fma2, half, &cases).into_iter().zip(&cases) {
            for shift in [0, 16] {
                let expected = exact_fma(half, case.map(|word| (word >> shift) as u16));
                assert_same((half.widen)((result >> shift) as u16), expected, half.name, case);
            }
        }
    }
}

fn dot_products_are_exact(gpu: &Gpu) {
    let bytes = |word: u32| word.to_le_bytes().map(|byte| i32::from(byte as i8));
    let mut cases = random(256);
    cases[0] = [0x8080_8080; 3];
    check(gpu, Op::Dot4, &cases, |_, [a, b, c]| {
        (0..4).fold(c as i32 >> 1, |sum, i| sum + bytes(a)[i] * bytes(b)[i]) as u32
    });
    for half in [F16, BF16] {
        let value = |word, i: usize| bytes(word)[i] as f32;
        let pair = |word| u32::from((half.narrow)(value(word, 0))) | u32::from((half.narrow)(value(word, 1))) << 16;
        let pairs: Vec<_> = cases.iter().map(|case| case.map(pair)).collect();
        for (result, &case @ [a, b, c]) in apply(gpu, Op::DotQuads, &half, &pairs).into_iter().zip(&cases) {
            let expected = (0..2).fold(1.0, |sum, i| sum + value(a, i) * (value(b, i) + value(c, i)));
            assert_same(f32::from_bits(result), expected, half.name, case);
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

/// `Element` in tiles.cu.
#[derive(Clone, Copy, Debug)]
enum Element {
    F16,
    Bf16,
    I8,
    Fp8,
}

/// 1 + a bᵀ, where `lines` holds 16 lines of 64 bytes for each.
fn tile(gpu: &Gpu, element: Element, wrong_layout: bool, lines: &[u8]) -> Vec<f32> {
    assert_eq!(lines.len(), 32 * 64);
    let inputs = [bytemuck::pod_collect_to_vec(lines), vec![element as u32, wrong_layout.into()]].concat();
    // SAFETY: the kernel reads those words, and writes 256 floats.
    let sums = unsafe { Run { template: &TILE, params: &[], blocks: 1, outputs: 256 }.on(gpu, &inputs) };
    bytemuck::cast_vec(sums.unwrap())
}

/// The same of the lines' values, which are small enough for every sum to be exact.
fn exact_tile(values: &[f32]) -> Vec<f32> {
    let lines: Vec<_> = values.chunks(values.len() / 32).collect();
    (0..256).map(|i| lines[i / 16].iter().zip(lines[16 + i % 16]).fold(1.0, |sum, (a, b)| sum + a * b)).collect()
}

fn matrix_tiles_are_exact(gpu: &Gpu) {
    let bytes: Vec<u8> = random(32 * 64).iter().map(|case| case[0] as u8).collect();
    let values: Vec<f32> = bytes.iter().map(|&byte| (byte as i8).into()).collect();
    assert_eq!(tile(gpu, Element::I8, false, &bytes), exact_tile(&values));
    for (element, half) in [(Element::F16, F16), (Element::Bf16, BF16)] {
        let values = &values[..32 * 32];
        let bytes: Vec<u8> = values.iter().flat_map(|&value| (half.narrow)(value).to_le_bytes()).collect();
        assert_eq!(tile(gpu, element, false, &bytes), exact_tile(values), "{element:?}");
        assert_ne!(tile(gpu, element, true, &bytes), exact_tile(values), "a wrong layout went unnoticed");
    }
}

fn fp8_is_read_in_the_gpus_own_dialect(gpu: &Gpu) {
    // What OCP makes of these codes. FNUZ has them at half of that.
    const CODES: [(u8, f32); 6] = [(0x00, 0.0), (0x38, 1.0), (0xB8, -1.0), (0x3D, 1.625), (0x4B, 5.5), (0xD0, -8.0)];
    let picks = random(32 * 64).into_iter().map(|case| CODES[case[0] as usize % CODES.len()]);
    let (mut codes, values): (Vec<_>, Vec<_>) = picks.unzip();
    let (scale, nan) = match gpu.arch().name {
        "gfx942" => (0.5, 0x80),
        _ if gpu.arch().fp8 => (1.0, 0x7F),
        _ => return assert_eq!(tile(gpu, Element::Fp8, false, &codes), [1.0; 256], "fp8 exists, and is not tested"),
    };
    let expected = exact_tile(&Vec::from_iter(values.iter().map(|value| value * scale)));
    assert_eq!(tile(gpu, Element::Fp8, false, &codes), expected);
    codes[0] = nan;
    let sums = tile(gpu, Element::Fp8, false, &codes);
    assert!(sums[..16].iter().all(|sum| sum.is_nan()) && sums[16..] == expected[16..]);

    // Each code alone in a line, against lines that start with 0x38.
    for first in (0..=255).step_by(16) {
        codes.fill(0);
        (0..32).for_each(|line| codes[64 * line] = if line < 16 { first + line as u8 } else { 0x38 });
        for (code, &sum) in (first..=255).zip(tile(gpu, Element::Fp8, false, &codes).iter().step_by(16)) {
            let magnitude = e4m3(u32::from(code & 0x7F));
            let value = if code < 0x80 { magnitude } else { -magnitude } * scale;
            let is_nan = code == nan || (nan, code) == (0x7F, 0xFF);
            assert!(if is_nan { sum.is_nan() } else { sum == 1.0 + value * scale }, "{code:#x} gave {sum}");
        }
    }
}

fn mxfp4_is_rounded_and_scaled(gpu: &Gpu) {
    // Each tie, a value too large, and what they become.
    const VALUES: [f32; 10] = [0.25, 0.4, -0.75, 1.25, -1.5, 1.75, -2.5, 3.5, 5.0, -7.9];
    const LEVELS: [f32; 10] = [0.0, 0.5, -1.0, 1.0, -1.5, 2.0, -2.0, 4.0, 4.0, -6.0];
    let picks = Vec::from_iter(random(32 * 128).into_iter().map(|case| case[0] as usize % VALUES.len()));
    // Only the low byte counts.
    let mut scales = Vec::from_iter(random(32 * 4).into_iter().map(|case| case[1] << 8 | (126 + case[2] % 3)));
    let scaled = |(at, &pick): (usize, &usize)| LEVELS[pick] * 2f32.powi(i32::from(scales[at / 32] as u8) - 127);
    let expected = exact_tile(&Vec::from_iter(picks.iter().enumerate().map(scaled)));
    scales[2] = 255;
    let inputs = Vec::from_iter(picks.iter().map(|&pick| VALUES[pick].to_bits()).chain(scales));
    let run = Run { template: &SCALED, params: &["Matrix".into()], blocks: 1, outputs: 256 };
    // SAFETY: the kernel reads those words, and writes 256 floats.
    let sums: Vec<f32> = bytemuck::cast_vec(unsafe { run.on(gpu, &inputs) }.unwrap());
    assert!(sums[..16].iter().all(|sum| sum.is_nan()), "a scale of 255 is a NaN");
    assert_eq!(sums[16..], expected[16..]);
}

fn sums_feed_a_product_with_a_transposed_operand(gpu: &Gpu) {
    let values: Vec<f32> = random(512).iter().map(|case| f32::from(case[0] as i8)).collect();
    let run = Run { template: &CHAINED, params: &[], blocks: 1, outputs: 256 };
    // SAFETY: the kernel reads 512 floats and writes 256.
    let sums = unsafe { run.on(gpu, bytemuck::cast_slice(&values)) }.unwrap();
    let dot = |i: usize| (0..16).map(|k| values[i / 16 * 16 + k] * values[256 + k * 16 + i % 16]).sum::<f32>();
    assert_eq!(Vec::from_iter(sums.into_iter().map(f32::from_bits)), Vec::from_iter((0..256).map(dot)));
}
