//! Matmuls whose activations are rotated or rounded to narrow numbers, alone, merged and with experts.

use std::sync::LazyLock;

use rayon::prelude::*;

use super::{Known, any_shape, dot};
use crate::ops::linear::gpu::Tiling;
use crate::ops::quantize::mxfp4::cases::{self as mxfp4, E2M1, nearest_place};
use crate::testing::{Case, Needs, OTHER_GATES, Placement, Random, Trial, far, gate_in_f64, round_to, sweep};
use crate::{
    Activations, DType, Device, Encoded, ExpertLinear, Experts, Format, Gate, Linear, MergedLinear, Result, Rotation,
    RotationData, ScaleRule, Tensor, TensorData,
};

use Activations::{Fp8, Fp8Token, Int8, Int8Group, Int8Token, Mxfp4, Native};

pub(crate) fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    let grids = [Fp8, Int8Group].map(|kind| [Format::Int4, Format::Int5, Format::Mxfp4].map(|format| (format, kind)));
    let others = [
        (Format::Mxfp4, Mxfp4),
        (Format::Int4, Fp8Token),
        (Format::Int4, Int8Token),
        (Format::Q8_0, Fp8),
        (Format::Fp8, Fp8Token),
        (Format::Nvfp4, Mxfp4),
        (Format::Nvfp4Scaled, Mxfp4),
    ];
    for (format, kind) in grids.into_iter().flatten().chain(others) {
        cases.push(Case::new(format!("rounded/{format}/{kind}"), move |trial| rounded(trial, format, kind)));
    }
    for kind in [Native, Int8, Fp8, Int8Token] {
        cases.push(Case::new(format!("rotated/{kind}"), move |trial| rotated(trial, kind)));
    }
    for kind in [Native, Int8, Fp8, Fp8Token, Int8Group, Mxfp4] {
        cases.push(Case::new(format!("rotated/{kind}/large"), move |trial| large(trial, kind)).needs(Needs::Hardware));
    }
    for tiling in Tiling::samples().into_iter().filter(|tiling| matches!(tiling, Tiling::GemvTma(_))) {
        cases.push(
            Case::new(format!("merged/tiling/{tiling}"), move |trial| tiled(trial, tiling)).needs(tiling.needs()),
        );
    }
    for tiling in Tiling::samples() {
        let case = Case::new(format!("merged/gated/tiling/{tiling}"), move |trial| gated_tiled(trial, tiling));
        cases.push(case.needs(tiling.needs()));
    }
    for (tokens, cluster) in [(64, 1), (64, 4), (128, 1), (128, 3), (192, 1), (192, 2), (256, 1)] {
        let tiling = Tiling::wgmma(tokens, 2, cluster);
        for (name, format) in [("rounded", Format::Int4), ("rounded/fp8", Format::Fp8)] {
            let case = Case::new(format!("{name}/tiling/{tiling}"), move |trial| fp8_tiled(trial, format, tiling));
            cases.push(case.needs(Needs::Wgmma));
        }
    }
    cases.extend([
        Case::new("rounded/edge/any-zero-point", any_zero_point),
        Case::new("rounded/fp8/any-scales", any_fp8_scales),
        Case::new("rotated/long-rows", long_rows).needs(Needs::Hardware),
        Case::new("rounded/mxfp4/calls", mxfp4_calls),
        Case::new("rounded/encoded", encoded),
        Case::new("rounded/edge/nan-stays-in-its-row", nan_stays_in_its_row),
        Case::new("rounded/edge/negative-zero", negative_zero),
        far("rotated", far_offsets),
        sweep("rotated", 5, anything),
        Case::new("rotated/f32", in_f32),
        Case::new("rotated/experts", experts),
        Case::new("rotated/refusals", refusals),
        Case::new("merged/formats", merged_formats),
        Case::new("merged/rotations", merged_rotations),
        Case::new("merged/gated", gated),
        Case::new("merged/gate/others", other_gates),
        Case::new("merged/gated/large", gated_large).needs(Needs::Hardware),
        Case::new("merged/graph", graph).needs(Needs::Gpu),
        Case::new("merged/large", merged_large).needs(Needs::Hardware),
    ]);
    cases
}

/// A rotation as a checkpoint has it.
pub(crate) struct Arrays {
    scales: Vec<f32>,
    pairs: Vec<i16>,
    theta: Vec<f32>,
}

impl Arrays {
    pub fn new(random: &mut Random, rounds: usize, k: usize) -> Self {
        let mut pairs = Vec::from_iter((0..rounds * k).map(|at| (at % 128) as i16));
        for group in pairs.chunks_mut(128) {
            (1..group.len()).for_each(|last| group.swap(last, random.below(last + 1)));
        }
        let scales = random.gaussian(k, DType::F32).iter().map(|log| (log / 4.0).exp()).collect();
        Self { scales, pairs, theta: random.gaussian(rounds * k / 2, DType::F32) }
    }

    pub fn data(&self) -> Result<RotationData> {
        Ok(RotationData::new(&self.scales, &self.pairs, &self.theta)?)
    }

    pub fn on(trial: &mut Trial, rounds: usize, k: usize) -> Result<(Self, Rotation)> {
        let arrays = Self::new(&mut trial.random, rounds, k);
        Rotation::load(trial.stream, &arrays.data()?).map(|rotation| (arrays, rotation))
    }

    fn rotate(&self, row: &mut [f32], sin_cos: &[(f64, f64)]) {
        let mut v = Vec::from_iter(row.iter().zip(&self.scales).map(|(&x, &scale)| f64::from(x) * f64::from(scale)));
        for (at, (pair, (sin, cos))) in self.pairs.chunks(2).zip(sin_cos).enumerate() {
            let [i, j] = [0, 1].map(|side| 2 * at % row.len() / 128 * 128 + pair[side] as usize);
            (v[i], v[j]) = (cos * v[i] + sin * v[j], cos * v[j] - sin * v[i]);
        }
        row.iter_mut().zip(v).for_each(|(x, v)| *x = v as f32);
    }
}

/// What a matmul multiplies in place of `x`, whose rows have `k` values. The finer kinds are not rounded here.
pub(crate) fn after_prologue(x: &[f32], k: usize, arrays: Option<&Arrays>, kind: Activations) -> Vec<f32> {
    static INTEGERS: LazyLock<Vec<f64>> = LazyLock::new(|| (0..128).map(f64::from).collect());
    static E4M3: LazyLock<Vec<f64>> = LazyLock::new(|| {
        let value = |code: i32| if code < 8 { f64::from(code) } else { f64::from((8 + code % 8) << (code / 8 - 1)) };
        (0..127).map(|code| value(code) / 512.0).collect()
    });
    let sin_cos =
        Vec::from_iter(arrays.iter().flat_map(|arrays| &arrays.theta).map(|&angle| f64::from(angle).sin_cos()));
    let mut x = x.to_vec();
    x.par_chunks_mut(k.max(1)).for_each(|row| {
        arrays.inspect(|arrays| arrays.rotate(row, &sin_cos));
        match kind {
            Fp8 => row.chunks_mut(128).for_each(|group| round(group, &E4M3, DType::F32)),
            Int8Group => row.chunks_mut(128).for_each(|group| round(group, &INTEGERS, DType::F32)),
            Fp8Token => round(row, &E4M3, DType::Bf16),
            Int8Token => round(row, &INTEGERS, DType::Bf16),
            Mxfp4 => row.chunks_mut(32).for_each(round_to_mxfp4),
            _ => {}
        }
    });
    x
}

fn round(span: &mut [f32], levels: &[f64], through: DType) {
    let peak = span.iter().fold(0f32, |peak, x| peak.max(x.abs()));
    let scale = (peak * (1.0 / levels[levels.len() - 1] as f32)).max(1e-10);
    for x in span {
        let level = levels[nearest_place(levels, (round_to(through, *x) * (1.0 / scale)).abs().into())];
        *x = (level as f32 * scale).copysign(*x);
    }
}

fn round_to_mxfp4(block: &mut [f32]) {
    let (byte, codes) = mxfp4::reference(block, ScaleRule::Rounded);
    for (x, code) in block.iter_mut().zip(codes) {
        *x = ((E2M1[code as usize % 8] * 2f64.powi(byte as i32 - 127)) as f32).copysign(*x);
    }
}

/// A weight with a bias, and the rotation that it expects.
type Part<'a> = (&'a Known, Option<&'a (Arrays, Rotation)>, Activations);

/// One call.
#[derive(Clone, Copy, Debug)]
struct Call {
    m: usize,
    x: DType,
    y: DType,
    placement: Placement,
    tiling: Option<Tiling>,
    bound: Option<f64>,
    gate: Option<Gate>,
}

impl Call {
    fn new(m: usize) -> Self {
        Self { m, x: DType::Bf16, y: DType::Bf16, placement: Placement::Plain, tiling: None, bound: None, gate: None }
    }

    /// Holds each part's outputs against the reference. The spans differ in size, so it shows which share a scale.
    fn check(self, trial: &mut Trial, parts: &[Part]) -> Result<()> {
        let stream = trial.stream;
        let m = self.m;
        let k = parts[0].0.weight.columns();
        let n = parts.iter().map(|part| part.0.weight.rows()).sum();
        let mut values = trial.random.gaussian(m * k, self.x);
        if parts[0].2 != Int8 {
            values.chunks_mut(32).step_by(7).flatten().for_each(|x| *x *= 4.0);
        }
        let x = trial.input(self.x, &[m, k], self.placement, &values)?;
        let (bias_values, bias) = trial.gaussian(DType::F32, &[n], Placement::Plain)?;
        let mut linears = Vec::new();
        let mut ranges = Vec::<std::ops::Range<usize>>::new();
        for &(known, rotation, kind) in parts {
            let first = ranges.last().map_or(0, |range| range.end);
            let rows = first..first + known.weight.rows();
            let rotation = rotation.map(|(_, rotation)| rotation);
            let linear = Linear::new(&known.weight).activations(kind).bias(bias.view().narrow(0, rows.clone())?);
            linears.push(Linear { rotation, tiling: self.tiling, ..linear });
            ranges.push(rows);
        }
        trial.context(format!("{linears:?}, {self:?}"));
        let merged = MergedLinear::new(&linears);
        let (merged, n) = self.gate.map_or((merged, n), |gate| (merged.gated().gate(gate), n / 2));
        let got = trial.twice((self.y, &[m, n], self.placement), |y| merged.run(stream, x.view(), y))?;
        let wants = Vec::from_iter(parts.iter().zip(ranges).map(|(&(known, rotation, kind), rows)| {
            let x = after_prologue(&values, k, rotation.map(|(arrays, _)| arrays), kind);
            let mut want = known.reference(trial, &x, m);
            want.iter_mut().zip(bias_values[rows.clone()].iter().cycle()).for_each(|(y, &bias)| *y += f64::from(bias));
            (rows, want, self.bound.unwrap_or(if kind == Int8 { 1.2e-2 } else { 5e-3 }))
        }));
        if let (Some(function), [(_, gates, gate_bound), (_, ups, up_bound)]) = (self.gate, &wants[..]) {
            let want = gates.iter().zip(ups).map(|(&gate, &up)| gate_in_f64(function, gate, up));
            trial.close(&got, &Vec::from_iter(want), gate_bound + up_bound);
            return Ok(());
        }
        for (rows, want, bound) in wants {
            trial.close(&Vec::from_iter(got.chunks(n).flat_map(|row| &row[rows.clone()]).copied()), &want, bound);
        }
        Ok(())
    }
}

/// Where neither side passes through 16 bits that cannot hold it, only the error of the sums is left.
fn rounded(trial: &mut Trial, format: Format, kind: Activations) -> Result<()> {
    let known = Known::gaussian(trial, format, 75, 600, 0.04)?;
    let is_exact = (format, kind) == (Format::Mxfp4, Mxfp4) || *trial.stream.device() == Device::cpu();
    let exact = Call { y: DType::F32, bound: is_exact.then_some(1e-5), ..Call::new(3) };
    let placement = trial.random.pick(&Placement::ALL[1..]);
    let other = Call { x: trial.random.pick(&DType::FLOATS), placement, y: DType::F32, ..Call::new(70) };
    [exact, other].into_iter().try_for_each(|call| call.check(trial, &[(&known, None, kind)]))?;
    let empty = Known::gaussian(trial, format, 5, 0, 1.0)?;
    exact.check(trial, &[(&empty, None, kind)])
}

/// `GemmWgmma` for e4m3, with a remainder in each direction and more work tiles than SMs, and then with a gate. In the
/// last shape, pairs of blocks share their tokens.
fn fp8_tiled(trial: &mut Trial, format: Format, tiling: Tiling) -> Result<()> {
    let call = |m| Call { tiling: Some(tiling), ..Call::new(m) };
    let shapes = [
        (129, 16, 128, DType::F32),
        (259, 296, 2432, DType::Bf16),
        (700, 6200, 384, DType::F16),
        (900, 6280, 640, DType::F16),
    ];
    for (m, n, k, y) in shapes {
        let known = Known::gaussian(trial, format, n, k, 0.03)?;
        Call { y, ..call(m) }.check(trial, &[(&known, None, Fp8Token)])?;
    }
    let pair = weights(trial, 1024, [(format, 200); 2])?;
    Call { gate: Some(Gate::SwiGlu), ..call(300) }.check(trial, &pair.each_ref().map(|it| (it, None, Fp8Token)))
}

/// Up to 16, a code less its zero point is a number of e4m3. Past that it is not, unless its scale is zero.
fn any_zero_point(trial: &mut Trial) -> Result<()> {
    for (zeros, are_scaled) in [(17, true), (18, true), (256, true), (256, false)] {
        let mut blocks = trial.random.encoded(Format::Int4, 24 * 256, 0.05)?;
        for block in blocks.chunks_mut(Format::Int4.block_bytes()).step_by(2) {
            block[2] = (zeros - 1 - trial.random.below(zeros) * trial.random.below(2)) as u8;
            block[..2].iter_mut().for_each(|byte| *byte *= u8::from(are_scaled));
        }
        let known = Known::from_blocks(trial, Format::Int4, [24, 256], &blocks)?;
        Call { y: DType::F32, ..Call::new(130) }.check(trial, &[(&known, None, Fp8Token)])?;
    }
    Ok(())
}

/// wgmma takes fp8's codes only where two blocks have one scale or one is all zeros, and no code is its NaN.
fn any_fp8_scales(trial: &mut Trial) -> Result<()> {
    let size = Format::Fp8.block_bytes();
    let edits: [fn(&mut [u8]); 4] =
        [|block| block.fill(0), |block| block[..4].fill(0), |block| block[2] ^= 0x40, |block| block[9] = 0x7F];
    for edit in edits {
        let mut blocks = trial.random.encoded(Format::Fp8, 24 * 256, 0.05)?;
        blocks.chunks_mut(size).step_by(3).for_each(edit);
        let known = Known::from_blocks(trial, Format::Fp8, [24, 256], &blocks)?;
        Call { y: DType::F32, ..Call::new(130) }.check(trial, &[(&known, None, Fp8Token)])?;
    }
    Ok(())
}

/// A GPU keeps only the start of such a row while it looks for the peak.
fn long_rows(trial: &mut Trial) -> Result<()> {
    for (m, k) in [(4, 21_632), (258, 5504)] {
        let known = Known::gaussian(trial, Format::Int4, 64, k, 0.02)?;
        let rotation = Arrays::on(trial, 2, k)?;
        Call::new(m).check(trial, &[(&known, Some(&rotation), Fp8Token)])?;
    }
    Ok(())
}

fn anything(trial: &mut Trial) -> Result<()> {
    let [m, n, k] = any_shape(trial);
    let format = trial.random.pick(&[Format::Int4, Format::Int5, Format::Mxfp4]);
    let kinds = [Native, Fp8, Fp8Token, Int8Group, Int8Token, Mxfp4];
    let kind = trial.random.pick(&kinds[..if format == Format::Mxfp4 { 6 } else { 5 }]);
    let k = k.next_multiple_of(128);
    let rounds = trial.random.below(9);
    let known = Known::gaussian(trial, format, n, k, 0.03)?;
    let rotation = Arrays::on(trial, rounds.max(1), k)?;
    let call = Call { y: DType::F32, placement: trial.random.placement(), ..Call::new(m) };
    // A rotation's last bit can tip a value to the next narrow number, which only many values would average out.
    call.check(trial, &[(&known, Some(&rotation).filter(|_| rounds > 0 && (kind == Native || m * k > 1 << 16)), kind)])
}

/// Few tokens are encoded in the main loop, unless they are rotated or not aligned. Each way gives exact products.
fn mxfp4_calls(trial: &mut Trial) -> Result<()> {
    let [a, b] = weights(trial, 640, [(Format::Mxfp4, 24), (Format::Mxfp4, 150)])?;
    let rotation = Arrays::on(trial, 2, 640)?;
    let exact = |m, x, placement| Call { x, y: DType::F32, placement, bound: Some(1e-5), ..Call::new(m) };
    exact(20, DType::F16, Placement::Plain).check(trial, &[(&a, None, Mxfp4)])?;
    exact(3, DType::Bf16, Placement::Odd).check(trial, &[(&a, None, Mxfp4)])?;
    exact(3, DType::Bf16, Placement::Plain).check(trial, &[(&a, None, Mxfp4), (&b, None, Mxfp4)])?;
    Call::new(3).check(trial, &[(&a, Some(&rotation), Mxfp4)])?;

    let stream = trial.stream;
    let [m, n, k] = [4, 24, 640];
    for placement in [Placement::Plain, Placement::Odd] {
        let mut values = trial.random.gaussian(m * k, DType::Bf16);
        values[2 * k..3 * k].fill(0.0);
        let want = a.reference(trial, &after_prologue(&values, k, None, Mxfp4), m);
        (values[5], values[2 * k - 1]) = (f32::NAN, f32::INFINITY);
        let x = trial.input(DType::Bf16, &[m, k], placement, &values)?;
        let linear = Linear::new(&a.weight).activations(Mxfp4);
        let got = trial.twice((DType::F32, &[m, n], Placement::Plain), |y| linear.run(stream, x.view(), y))?;
        trial.confined(&got, &want, n, |row| row < 2, 1e-5);
    }
    Ok(())
}

fn rotated(trial: &mut Trial, kind: Activations) -> Result<()> {
    let known = Known::gaussian(trial, Format::Int4, 40, 1152, 0.04)?;
    let rotation = Arrays::on(trial, 8, 1152)?;
    let many = if kind == Int8Token { 258 } else { 70 };
    [2, many].into_iter().try_for_each(|m| Call::new(m).check(trial, &[(&known, Some(&rotation), kind)]))
}

/// With no rounding at all, each number of rounds. Equal rounds make the shortest cycles that the lanes can meet.
fn in_f32(trial: &mut Trial) -> Result<()> {
    let known = Known::gaussian(trial, Format::F32, 20, 384, 0.05)?;
    for rounds in 1..=8 {
        let mut arrays = Arrays::new(&mut trial.random, rounds, 384);
        arrays.pairs.chunks_mut(384).for_each(|round| round[..128].sort_unstable());
        let rotation = Rotation::load(trial.stream, &arrays.data()?)?;
        let placement = trial.random.pick(&Placement::ALL);
        let call = Call { x: DType::F32, y: DType::F32, placement, bound: Some(1e-5), ..Call::new(3) };
        call.check(trial, &[(&known, Some(&(arrays, rotation)), Native)])?;
    }
    Ok(())
}

/// Shapes on which a real GPU takes its other kernels.
fn large(trial: &mut Trial, kind: Activations) -> Result<()> {
    let format = if kind == Mxfp4 { Format::Mxfp4 } else { Format::Int4 };
    let known = Known::gaussian(trial, format, 520, 2944, 0.02)?;
    let rotation = Arrays::on(trial, 8, 2944)?;
    for m in [1, 16, 33, 300] {
        Call::new(m).check(trial, &[(&known, Some(&rotation), kind)])?;
    }
    let unrotated: &[usize] = if kind == Mxfp4 { &[1, 8, 16, 32] } else { &[] };
    unrotated.iter().try_for_each(|&m| Call::new(m).check(trial, &[(&known, None, kind)]))
}

fn weights<const N: usize>(trial: &mut Trial, k: usize, parts: [(Format, usize); N]) -> Result<[Known; N]> {
    let all =
        parts.into_iter().map(|(format, n)| Known::gaussian(trial, format, n, k, 0.04)).collect::<Result<Vec<_>>>();
    Ok(all?.try_into().unwrap_or_else(|_| unreachable!("there is one for each part")))
}

fn merged_formats(trial: &mut Trial) -> Result<()> {
    let parts = [(Format::Q4K, 75), (Format::Q6K, 21), (Format::Q8_0, 40), (Format::Q4K, 0), (Format::Bf16, 9)];
    let [q, k, v, empty, dense] = weights(trial, 512, parts)?;
    Call::new(3).check(trial, &[&q, &k, &v].map(|known| (known, None, Native)))?;
    Call { placement: Placement::Odd, ..Call::new(70) }
        .check(trial, &[&q, &empty, &k].map(|known| (known, None, Native)))?;
    Call::new(3).check(trial, &[(&q, None, Int8), (&k, None, Int8), (&dense, None, Native)])
}

/// Each part reads its own copy, or shares one.
fn merged_rotations(trial: &mut Trial) -> Result<()> {
    let [q, k, v] = weights(trial, 256, [(Format::Int4, 40), (Format::Int4, 24), (Format::Int4, 24)])?;
    let (a, b) = (Arrays::on(trial, 8, 256)?, Arrays::on(trial, 3, 256)?);
    for rotations in [[Some(&a), Some(&b), None], [Some(&b), Some(&a), Some(&b)]] {
        Call::new(3).check(trial, &[(&q, rotations[0], Fp8), (&k, rotations[1], Fp8), (&v, rotations[2], Fp8)])?;
    }
    Ok(())
}

fn merged_large(trial: &mut Trial) -> Result<()> {
    let [qk, v] = weights(trial, 2048, [(Format::Q4K, 2560), (Format::Q6K, 512)])?;
    let call = |m| Call { x: DType::F16, y: DType::F16, ..Call::new(m) };
    [1, 8, 32, 100].into_iter().try_for_each(|m| call(m).check(trial, &[(&qk, None, Native), (&v, None, Native)]))
}

fn tiled(trial: &mut Trial, tiling: Tiling) -> Result<()> {
    let parts = weights(trial, 2304, [(Format::Q4K, 296), (Format::Q8_0, 16), (Format::Q4_0, 777)])?;
    Call { tiling: Some(tiling), ..Call::new(tiling.tokens()) }
        .check(trial, &parts.each_ref().map(|it| (it, None, Native)))
}

/// In one launch, with a copy of x for each part, and in two where the parts take different activations.
fn gated(trial: &mut Trial) -> Result<()> {
    let [gate, up, dense] = weights(trial, 512, [(Format::Iq2Xs, 75), (Format::Q6K, 75), (Format::F16, 75)])?;
    let (a, b) = (Arrays::on(trial, 8, 512)?, Arrays::on(trial, 3, 512)?);
    let call = |m| Call { gate: Some(Gate::SwiGlu), ..Call::new(m) };
    call(1).check(trial, &[(&gate, None, Native), (&up, None, Native)])?;
    call(3).check(trial, &[(&gate, Some(&a), Native), (&up, Some(&b), Native)])?;
    Call { y: DType::F32, placement: Placement::Odd, ..call(70) }
        .check(trial, &[(&up, None, Int8), (&dense, None, Native)])?;

    let stream = trial.stream;
    let [short] = weights(trial, 512, [(Format::Q6K, 74)])?;
    let x = Tensor::zeros(stream, DType::F32, [1, 512])?;
    let mut y = Tensor::zeros(stream, DType::F32, [1, 75])?;
    let [gate, up, short] = [&gate, &up, &short].map(|known| Linear::new(&known.weight));
    trial.refused(MergedLinear::new(&[gate, up, up]).gated().run(stream, &x, &mut y), "2 parts, not 3");
    trial.refused(MergedLinear::new(&[gate, short]).gated().run(stream, &x, &mut y), "up projection has 74");
    Ok(())
}

/// In one launch, and on Hopper in two.
fn other_gates(trial: &mut Trial) -> Result<()> {
    let parts = weights(trial, 512, [(Format::Q8_0, 75), (Format::Q4K, 75)])?;
    for (_, gate) in OTHER_GATES {
        for m in [3, 40] {
            Call { gate: Some(gate), ..Call::new(m) }.check(trial, &parts.each_ref().map(|it| (it, None, Native)))?;
        }
    }
    Ok(())
}

fn gated_large(trial: &mut Trial) -> Result<()> {
    for n in [520, 14_336] {
        let [gate, up] = weights(trial, 2048, [(Format::Iq3Xxs, n), (Format::Q4K, n)])?;
        for m in [1, 8, 32, 100] {
            let call = Call { x: DType::F16, y: DType::F16, gate: Some(Gate::SwiGlu), ..Call::new(m) };
            call.check(trial, &[(&gate, None, Native), (&up, None, Native)])?;
        }
    }
    Ok(())
}

fn gated_tiled(trial: &mut Trial, tiling: Tiling) -> Result<()> {
    let parts = weights(trial, 2304, [(Format::Q4K, 296), (Format::Q8_0, 296)])?;
    Call { tiling: Some(tiling), gate: Some(Gate::SwiGlu), ..Call::new(tiling.limit().min(tiling.tokens() + 3)) }
        .check(trial, &parts.each_ref().map(|it| (it, None, Native)))
}

/// A graph keeps the rotation and its scratch alive.
fn graph(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let parts = weights(trial, 256, [(Format::Int4, 40); 3])?;
    let (_, rotation) = Arrays::on(trial, 8, 256)?;
    let (_, x) = trial.gaussian(DType::Bf16, &[3, 256], Placement::Plain)?;
    let linears = parts.each_ref().map(|known| Linear::new(&known.weight).rotation(&rotation).activations(Fp8));
    let want = trial
        .twice((DType::Bf16, &[3, 120], Placement::Plain), |y| MergedLinear::new(&linears).run(stream, x.view(), y))?;
    let mut y = trial.output(DType::Bf16, &[3, 120], Placement::Plain)?;
    let graph = stream.capture(|| MergedLinear::new(&linears).run(stream, x.view(), y.view_mut()))?;
    drop((rotation, parts));
    let _squatter = Arrays::on(trial, 8, 256)?;
    stream.replay(&graph)?;
    let got = trial.read(&y)?;
    trial.identical(&got, &want);
    Ok(())
}

/// A few routes are a work tile each, and many are grouped.
fn experts(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let shape @ [count, n, k] = [6, 24, 256];
    let top = 2;
    let (arrays, rotation) = Arrays::on(trial, 8, k)?;
    for (tokens, format, kind) in [(1, Format::Int4, Native), (30, Format::Int4, Fp8), (30, Format::Mxfp4, Mxfp4)] {
        let blocks = trial.random.encoded(format, count * n * k, 0.05)?;
        let data = TensorData::new("experts", format, &shape, &blocks)?;
        let stack = Experts::load(stream, data)?;
        let weights = data.to_f32();
        trial.context(format!("{tokens} tokens, {kind}"));
        let ids = Vec::from_iter((0..tokens * top).map(|_| trial.random.below(count) as u32));
        let (values, x) = trial.gaussian(DType::Bf16, &[tokens, k], Placement::Plain)?;
        let op = ExpertLinear::new(&stack).rotation(&rotation);
        let on_device = Tensor::from_slice(stream, &ids, [tokens, top])?;
        let output = (DType::F32, &[tokens, top, n][..], Placement::Plain);
        let got = trial.twice(output, |y| op.activations(kind).run(stream, x.view(), &on_device, y))?;
        let x = after_prologue(&values, k, Some(&arrays), kind);
        let want =
            |at: usize| dot(&x[at / n / top * k..][..k], &weights[(ids[at / n] as usize * n + at % n) * k..][..k]);
        trial.close(&got, &Vec::from_iter((0..got.len()).map(want)), 5e-3);
    }
    Ok(())
}

fn encoded(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let [m, n, k] = [3, 40, 160];
    let known = Known::gaussian(trial, Format::Mxfp4, n, k, 0.05)?;
    let (_, x) = trial.gaussian(DType::Bf16, &[m, k], Placement::Odd)?;
    let linear = Linear::new(&known.weight);
    let mut shared = Encoded::zeros(stream, Mxfp4, [m, k])?;
    shared.encode(stream, x.view())?;
    let output = (DType::F32, &[m, n][..], Placement::Plain);
    let alone = trial.twice(output, |y| linear.activations(Mxfp4).run(stream, x.view(), y))?;
    let got = trial.twice(output, |y| linear.run(stream, &shared, y))?;
    trial.identical(&got, &alone);
    trial.refused(
        linear.activations(Int8).run(stream, &shared, &mut Tensor::zeros(stream, DType::F32, [m, n])?),
        "x is mxfp4",
    );
    trial.refused(Encoded::zeros(stream, Mxfp4, [m, 48]), "whole blocks");
    trial.refused(Encoded::zeros(stream, Fp8, [m, k]), "not encoded ahead");
    Ok(())
}

/// Rows 0 and 1 are spoiled, and row 2 is all zeros.
fn nan_stays_in_its_row(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let [n, k] = [20, 256];
    let known = Known::gaussian(trial, Format::Int4, n, k, 0.05)?;
    let (arrays, rotation) = Arrays::on(trial, 2, k)?;
    for (kind, m) in [(Fp8, 4), (Int8Token, 4), (Mxfp4, 4), (Fp8Token, 130)] {
        trial.context(kind);
        let mut values = trial.random.gaussian(m * k, DType::Bf16);
        values[2 * k..3 * k].fill(0.0);
        let want = known.reference(trial, &after_prologue(&values, k, Some(&arrays), kind), m);
        (values[5], values[2 * k - 1]) = (f32::NAN, f32::INFINITY);
        let x = trial.input(DType::Bf16, &[m, k], Placement::Plain, &values)?;
        let linear = Linear::new(&known.weight).rotation(&rotation).activations(kind);
        let got = trial.twice((DType::F32, &[m, n], Placement::Plain), |y| linear.run(stream, x.view(), y))?;
        trial.confined(&got, &want, n, |row| row < 2, 5e-3);
    }
    Ok(())
}

fn refusals(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let [int4, dense] = weights(trial, 256, [(Format::Int4, 4), (Format::F16, 4)])?;
    let (arrays, fits) = Arrays::on(trial, 1, 256)?;
    let (_, narrow) = Arrays::on(trial, 1, 128)?;
    let x = Tensor::zeros(stream, DType::F32, [2, 256])?;
    let mut y = Tensor::zeros(stream, DType::F32, [2, 4])?;
    let linear = Linear::new(&int4.weight);
    let encoded = Encoded::zeros(stream, Int8, [2, 256])?;
    trial.refused(linear.rotation(&narrow).run(stream, &x, &mut y), "128 channels");
    trial.refused(linear.rotation(&fits).run(stream, &encoded, &mut y), "cannot be rotated");
    trial.refused(Linear::new(&dense.weight).activations(Fp8).run(stream, &x, &mut y), "block format");
    trial.refused(MergedLinear::new(&[linear; 2]).run(stream, &x, &mut y), "8 rows");
    trial.refused(MergedLinear::new(&[linear; 4]).run(stream, &x, &mut y), "4 parts");
    trial.refused(MergedLinear::new(&[]).run(stream, &x, &mut y), "0 parts");
    if *stream.device() != Device::cpu() {
        let on_host = Rotation::load(&Device::cpu().stream()?, &arrays.data()?)?;
        trial.refused(linear.rotation(&on_host).run(stream, &x, &mut y), "the rotation is on cpu");
    }
    Ok(())
}

/// FNUZ has a NaN where OCP's fp8 has −0, which is what a tiny negative value would round to.
fn negative_zero(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let [n, k] = [20, 128];
    let known = Known::gaussian(trial, Format::Int4, n, k, 0.05)?;
    let mut values = vec![0.0; k];
    values[..3].copy_from_slice(&[448.0, -1e-6, -0.0]);
    let x = trial.input(DType::F32, &[1, k], Placement::Plain, &values)?;
    for kind in [Fp8, Fp8Token] {
        trial.context(kind);
        let linear = Linear::new(&known.weight).activations(kind);
        let got = trial.twice((DType::F32, &[1, n], Placement::Plain), |y| linear.run(stream, x.view(), y))?;
        trial.close(&got, &known.reference(trial, &values, 1), 5e-3);
    }
    Ok(())
}

fn far_offsets(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let known = Known::gaussian(trial, Format::Int4, 24, 128, 0.05)?;
    let (_, rotation) = Arrays::on(trial, 2, 128)?;
    let linear = Linear::new(&known.weight).rotation(&rotation).activations(Fp8);
    trial.far_as_alone([128, 24], &|x, y| linear.run(stream, x, y))
}
