mod cpu;
pub(crate) mod producer;
pub(crate) mod prologue;

use std::collections::BTreeSet;
use std::fmt;

use rayon::prelude::*;

use super::gpu::Tiling;
use crate::testing::{Case, Needs, Placement, Trial, far, round_all, sweep};
use crate::{Activations, DType, Device, Encoded, Format, Linear, MergedLinear, Result, Tensor, TensorData, Weight};

/// What the activations are, and what they are rounded to.
pub(crate) type Kind = (DType, Activations);
pub(crate) const BF16: Kind = (DType::Bf16, Activations::Native);
pub(crate) const F16: Kind = (DType::F16, Activations::Native);
pub(crate) const F32: Kind = (DType::F32, Activations::Native);
pub(crate) const INT8: Kind = (DType::F32, Activations::Int8);

pub(crate) fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for &format in Format::ALL {
        for kind @ (dtype, activations) in [BF16, F16, F32, INT8] {
            let name = format!("linear/{format}/{}", if kind == INT8 { "int8" } else { dtype.name() });
            if !(format.is_dense() && activations == Activations::Int8) {
                cases.push(Case::new(&name, move |trial| small(trial, format, kind)));
                cases.push(Case::new(name + "/large", move |trial| large(trial, format, kind)).needs(Needs::Hardware));
            }
        }
    }
    for &format in Format::ALL {
        cases.push(Case::new(format!("linear/{format}/exact"), move |trial| exact(trial, format)));
    }
    for tiling in Tiling::samples() {
        let needs = if tiling.needs_tma() { Needs::Wgmma } else { Needs::Gpu };
        cases.push(Case::new(format!("linear/tiling/{tiling}"), move |trial| tiled(trial, tiling)).needs(needs));
    }
    cases.extend([
        Case::new("linear/gated", |trial| gated(trial, [40, 512], &[1, 40])),
        Case::new("linear/gated/large", |trial| gated(trial, [2056, 1024], &[1, 8, 24, 64, 700]))
            .needs(Needs::Hardware),
        sweep("linear", 30, anything),
        Case::new("linear/skinny", skinny),
        Case::new("linear/views", views),
        Case::new("linear/empty", empty),
        Case::new("linear/refusals", refusals),
        Case::new("linear/encoded", encoded),
        Case::new("linear/weight-range", weight_range),
        Case::new("linear/activation-range", activation_range),
        Case::new("linear/edge/huge-scale-over-zeros", huge_scale_over_zeros),
        Case::new("linear/edge/hidden-outliers", hidden_outliers),
        Case::new("linear/edge/identity", identity),
        Case::new("linear/edge/ragged-k", ragged_k),
        Case::new("linear/edge/extreme-codes", extreme_codes),
        Case::new("linear/edge/nan-stays-in-its-row", nan_stays_in_its_row),
        Case::new("linear/edge/scratch-under-a-graph", scratch_under_a_graph).needs(Needs::Gpu),
        Case::new("linear/edge/dependent-calls", dependent_calls).needs(Needs::Gpu).needs(Needs::Hardware),
        Case::new("linear/edge/busy-pipelines", busy_pipelines).needs(Needs::Wgmma),
        Case::new("linear/edge/many-rows", many_rows).needs(Needs::Hardware),
        far("linear", far_offsets),
    ]);
    cases.extend(cpu::cases());
    cases
}

/// It keeps several sums, since one would make each addition wait for the last.
pub(crate) fn dot(a: &[f32], b: &[f32]) -> f64 {
    let mut sums = [0.0; 8];
    let mut add = |a: &[f32], b: &[f32]| {
        sums.iter_mut().zip(a.iter().zip(b)).for_each(|(sum, (&a, &b))| *sum += f64::from(a) * f64::from(b));
    };
    let (a, a_rest) = a.as_chunks::<8>();
    let (b, b_rest) = b.as_chunks::<8>();
    a.iter().zip(b).for_each(|(a, b)| add(a, b));
    add(a_rest, b_rest);
    sums.iter().sum()
}

/// `x Wᵀ` for rows of `k`.
pub(crate) fn reference(x: &[f32], weight: &[f32], [m, n, k]: [usize; 3]) -> Vec<f64> {
    (0..m * n).into_par_iter().map(|at| dot(&x[at / n * k..][..k], &weight[at % n * k..][..k])).collect()
}

/// The numerical contract.
pub(crate) fn bound(format: Format, (x, activations): Kind, y: DType) -> f64 {
    match (format, x, y, activations) {
        (_, _, _, Activations::Int8) => 1.2e-2,
        (Format::F32, DType::F32, DType::F32, _) => 1e-5,
        _ => 5e-3,
    }
}

/// A weight on the device, with its exact values.
pub(crate) struct Known {
    pub weight: Weight,
    pub values: Vec<f32>,
}

/// One call.
#[derive(Clone, Copy)]
struct Call {
    m: usize,
    kind: Kind,
    y: DType,
    bias: Option<DType>,
    placements: [Placement; 2],
    exact: bool,
    tiling: Option<Tiling>,
}

impl Call {
    fn new(m: usize, kind: Kind) -> Self {
        Self { m, kind, y: kind.0, bias: None, placements: [Placement::Plain; 2], exact: false, tiling: None }
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { m, kind: (x, activations), y, bias, placements, .. } = self;
        write!(f, "M = {m}, {x} as {activations} to {y}, bias {bias:?}, {placements:?}")
    }
}

impl Known {
    pub fn from_blocks(trial: &Trial, format: Format, shape: [usize; 2], blocks: &[u8]) -> Result<Self> {
        let data = TensorData::new("weight", format, &shape, blocks)?;
        Ok(Self { values: data.to_f32(), weight: Weight::load(trial.stream, data)? })
    }

    /// K is rounded up to whole blocks.
    pub fn gaussian(trial: &mut Trial, format: Format, n: usize, k: usize, scale: f32) -> Result<Self> {
        let k = k.next_multiple_of(format.block_len());
        let blocks = trial.random.encoded(format, n * k, scale)?;
        Self::from_blocks(trial, format, [n, k], &blocks)
    }

    /// Makes the call twice on Gaussian inputs, and holds it against the reference and against itself.
    fn check(&self, trial: &mut Trial, call: Call) -> Result<()> {
        let m = call.m;
        let n = self.weight.rows();
        let k = self.weight.columns();
        trial.context(format!("{:?}, {call}", self.weight));
        let (x_values, x) = trial.gaussian(call.kind.0, &[m, k], call.placements[0])?;
        let bias = call.bias.map(|dtype| trial.gaussian(dtype, &[n], call.placements[1])).transpose()?;
        let mut linear =
            Linear { tiling: call.tiling, exact: call.exact, ..Linear::new(&self.weight).activations(call.kind.1) };
        let mut want = reference(&x_values, &self.values, [m, n, k]);
        if let Some((values, bias)) = &bias {
            linear = linear.bias(bias.view());
            want.iter_mut().zip(values.iter().cycle()).for_each(|(want, &bias)| *want += f64::from(bias));
        }
        let mut outputs = [(); 2].map(|()| trial.output(call.y, &[m, n], call.placements[1]));
        for y in outputs.iter_mut().flatten() {
            linear.run(trial.stream, x.view(), y.view_mut())?;
        }
        let [first, second] = outputs;
        let (first, second) = (trial.read(&first?)?, trial.read(&second?)?);
        trial.close(&first, &want, if call.exact { 1e-5 } else { bound(self.weight.format(), call.kind, call.y) });
        trial.identical(&second, &first);
        Ok(())
    }

    /// The matmul with exactly these activations.
    fn times(&self, trial: &mut Trial, (dtype, activations): Kind, x: &[f32]) -> Result<Vec<f32>> {
        let m = x.len() / self.weight.columns();
        let k = self.weight.columns();
        trial.context(format!("{:?}, M = {m}, {dtype} as {activations}", self.weight));
        let x = trial.input(dtype, &[m, k], Placement::Plain, x)?;
        let mut y = trial.output(DType::F32, &[m, self.weight.rows()], Placement::Plain)?;
        Linear::new(&self.weight).activations(activations).run(trial.stream, x.view(), y.view_mut())?;
        trial.read(&y)
    }
}

fn small(trial: &mut Trial, format: Format, kind: Kind) -> Result<()> {
    let known = Known::gaussian(trial, format, 75, 605, 0.04)?;
    known.check(trial, Call::new(3, kind))?;
    known.check(trial, Call { bias: Some(kind.0), ..Call::new(70, kind) })?;
    let blocks = trial.random.arbitrary(format, 300 * 256)?;
    Known::from_blocks(trial, format, [300, 256], &blocks)?.check(trial, Call { y: DType::F32, ..Call::new(5, kind) })
}

/// With nothing rounded, only the error of the f32 sums is left.
fn exact(trial: &mut Trial, format: Format) -> Result<()> {
    let known = Known::gaussian(trial, format, 75, 605, 0.04)?;
    let kind = trial.random.pick(&[BF16, F16]);
    [3, 40].into_iter().try_for_each(|m| known.check(trial, Call { y: DType::F32, exact: true, ..Call::new(m, kind) }))
}

/// Shapes on which a real GPU takes its other kernels.
fn large(trial: &mut Trial, format: Format, kind: Kind) -> Result<()> {
    let on_cpu = *trial.stream.device() == Device::cpu();
    let shapes: &[_] = if on_cpu { &[(520, 1376)] } else { &[(1040, 2848), (20_496, 544)] };
    for &(n, k) in shapes {
        let known = Known::gaussian(trial, format, n, k, 0.02)?;
        // Between them, the kinds reach each width of the decode loop.
        let few = if kind == BF16 {
            [8, 32]
        } else if kind == F16 {
            [16, 20]
        } else {
            [1, 16]
        };
        for m in [1, 33, 300].into_iter().chain(few).collect::<BTreeSet<_>>() {
            known.check(trial, Call { bias: (m > 16).then_some(DType::F32), ..Call::new(m, kind) })?;
        }
        if kind == F16 {
            known.check(trial, Call { y: DType::F32, exact: true, ..Call::new(if k > n { 9 } else { 1 }, kind) })?;
        }
    }
    let n = shapes[0].0;
    let blocks = trial.random.arbitrary(format, shapes[0].0 * 256)?;
    Known::from_blocks(trial, format, [n, 256], &blocks)?.check(trial, Call { y: DType::F32, ..Call::new(1, kind) })
}

/// An error is a ratio of norms, which says little of a few outputs or a few terms.
pub(crate) fn any_shape(trial: &mut Trial) -> [usize; 3] {
    let m = trial.random.size(1100);
    let k = 16 + trial.random.size(10_000);
    let k = k.next_multiple_of(trial.random.pick(&[1, 8, 256]));
    [m, 256 / m + 3 + trial.random.size(((1 << 22) / k).min((1 << 26) / (m * k)).min((1 << 19) / m)), k]
}

pub(crate) fn any_kind(trial: &mut Trial, format: Format) -> Kind {
    trial.random.pick(&[BF16, F16, F32, INT8][..if format.is_dense() { 3 } else { 4 }])
}

fn anything(trial: &mut Trial) -> Result<()> {
    let [m, n, k] = any_shape(trial);
    let format = trial.random.pick(Format::ALL);
    let kind = any_kind(trial, format);
    let random = &mut trial.random;
    let y = random.pick(&DType::FLOATS);
    let placements = [random.placement(), random.placement()];
    let call = Call { y, bias: random.pick(&[None, Some(kind.0)]), placements, ..Call::new(m, kind) };
    Known::gaussian(trial, format, n, k, 0.03)?.check(trial, call)
}

/// One kernel at one tiling, on shapes that leave each of its loops a remainder.
fn tiled(trial: &mut Trial, tiling: Tiling) -> Result<()> {
    let format = trial.random.pick(&[Format::Q4_0, Format::Q5_0, Format::Q8_0, Format::Q4K, Format::Q6K]);
    let tokens = tiling.tokens();
    let limit = tiling.limit();
    for (m, n, k) in [(tokens, 16, 32), (limit.min(tokens + 3), 296, 2336), (tokens.div_ceil(2), 777, 800)] {
        let call = Call { bias: Some(DType::F16), tiling: Some(tiling), ..Call::new(m, BF16) };
        Known::gaussian(trial, format, n, k, 0.03)?.check(trial, call)?;
    }
    Ok(())
}

/// A router's shape. A simulated GPU has too few SMs to choose slices for many tokens, so those are forced.
fn skinny(trial: &mut Trial) -> Result<()> {
    let known = Known::gaussian(trial, Format::Bf16, 20, 4200, 0.02)?;
    known.check(trial, Call { bias: Some(DType::F32), ..Call::new(1, BF16) })?;
    known.check(
        trial,
        Call { tiling: Some(Tiling::SplitK { slices: 5 }), placements: [Placement::Odd; 2], ..Call::new(64, BF16) },
    )
}

/// The result is the product of two, and so has twice the bound.
fn gated(trial: &mut Trial, [n, k]: [usize; 2], tokens: &[usize]) -> Result<()> {
    let stream = trial.stream;
    let format = Format::Q4K;
    let blocks = [trial.random.encoded(format, n * k, 0.05)?, trial.random.encoded(format, n * k, 0.05)?];
    let [gate, up] = blocks.each_ref().map(|blocks| TensorData::new("weight", format, &[n, k], blocks));
    let gate = gate?;
    let up = up?;
    let weight = Weight::load_gated(stream, gate, up)?;
    let linear = Linear::new(&weight).activations(Activations::Native);
    for (m, tiling) in tokens.iter().map(|&m| (m, None)).chain([(3, Some(Tiling::SplitK { slices: 2 }))]) {
        let linear = Linear { tiling, ..linear };
        let placement = trial.random.pick(&Placement::ALL);
        trial.context(format!("M = {m}, {placement:?}"));
        let (values, x) = trial.gaussian(DType::F16, &[m, k], Placement::Plain)?;
        let got = trial.twice((DType::F16, &[m, n], placement), |y| linear.run(stream, x.view(), y))?;
        let [gates, ups] = [gate, up].map(|part| reference(&values, &part.to_f32(), [m, n, k]));
        let want = gates.iter().zip(ups).map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up);
        trial.close(&got, &Vec::from_iter(want), 2.0 * bound(format, F16, DType::F16));
    }
    let x = Tensor::zeros(stream, DType::F16, [1, k])?;
    let mut y = Tensor::zeros(stream, DType::F16, [1, n])?;
    let odd = TensorData::new("odd", format, &[4, k], &blocks[0][..4 * format.row_bytes(k)?])?;
    trial.refused(linear.bias(&x).run(stream, &x, &mut y), "no bias");
    trial.refused(MergedLinear::new(&[linear; 2]).run(stream, &x, &mut y), "cannot be merged");
    trial.refused(weight.dequantize(stream, &mut Tensor::zeros(stream, DType::F32, [n, k])?), "the weight is gated");
    let is_whole = weight.to_blocks(stream)? == blocks.concat();
    trial.ensure(is_whole, || "the blocks are not the gate's and then the up projection's".into());
    trial.refused(Weight::load_gated(stream, odd, odd), "multiple of 8");
    trial.refused(Weight::load_gated(stream, gate, odd), "`odd` is q4_k [4,");
    Ok(())
}

fn views(trial: &mut Trial) -> Result<()> {
    let known = Known::gaussian(trial, Format::Q4_0, 72, 96, 0.1)?;
    for (x, y) in Placement::ALL.into_iter().flat_map(|x| Placement::ALL.map(|y| (x, y))) {
        for m in [2, 40] {
            let kind = trial.random.pick(&[BF16, F16, F32, INT8]);
            let out = trial.random.pick(&DType::FLOATS);
            let bias = Some(trial.random.pick(&DType::FLOATS));
            known.check(trial, Call { y: out, bias, placements: [x, y], ..Call::new(m, kind) })?;
        }
    }
    Ok(())
}

fn empty(trial: &mut Trial) -> Result<()> {
    for (m, n, k) in [(0, 5, 32), (3, 0, 32), (3, 5, 0), (40, 5, 0)] {
        for kind in [F32, INT8] {
            let call = Call { bias: Some(DType::F32), ..Call::new(m, kind) };
            Known::gaussian(trial, Format::Q4_0, n, k, 1.0)?.check(trial, call)?;
        }
    }
    Ok(())
}

fn refusals(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let weight = Known::gaussian(trial, Format::F16, 4, 32, 1.0)?.weight;
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(stream, dtype, shape);
    let x = zeros(DType::F32, &[2, 32])?;
    let mut y = zeros(DType::F32, &[2, 4])?;
    let linear = Linear::new(&weight);
    trial.refused(linear.run(stream, &zeros(DType::F32, &[2, 33])?, &mut y), "32 columns");
    trial.refused(linear.run(stream, &zeros(DType::F32, &[])?, &mut y), "32 columns");
    trial.refused(linear.run(stream, &x, &mut zeros(DType::F32, &[3, 4])?), "y is [3, 4]");
    trial.refused(linear.run(stream, &zeros(DType::U32, &[2, 32])?, &mut y), "x is u32");
    trial.refused(linear.bias(&x).run(stream, &x, &mut y), "bias is [2, 32]");
    trial.refused(linear.activations(Activations::Int8).run(stream, &x, &mut y), "block format");
    trial.refused(Weight::quantize(stream, &[f32::NAN; 32], [1, 32], Format::Q8_0), "weight");
    trial.refused(Weight::quantize(stream, &[0.0; 32], [32], Format::Q8_0), "not [N, K]");
    trial.refused(zeros(DType::F32, &[1 << 50]), "memory");
    if *stream.device() != Device::cpu() {
        let host = Device::cpu().stream()?;
        trial.refused(linear.run(stream, &Tensor::zeros(&host, DType::F32, [2, 32])?, &mut y), "x is on cpu");
        trial.refused(linear.run(&host, &x, &mut y), "the weight is on");
    }
    Ok(())
}

/// Activations that are encoded once give each matmul the bits that it would get by itself.
fn encoded(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let (n, k) = (40, 256);
    let weights = [Known::gaussian(trial, Format::Q4K, n, k, 0.05)?, Known::gaussian(trial, Format::Q8_0, n, k, 0.05)?];
    for (m, placement) in [(3, Placement::Plain), (70, Placement::Odd)] {
        let (values, x) = trial.gaussian(DType::F32, &[m, k], placement)?;
        let mut shared = Encoded::zeros(stream, Activations::Int8, [m, k])?;
        shared.encode(stream, x.view())?;
        for known in &weights {
            let alone = known.times(trial, INT8, &values)?;
            let linear = Linear::new(&known.weight);
            let mut y = trial.output(DType::F32, &[m, n], Placement::Plain)?;
            linear.run(stream, &shared, y.view_mut())?;
            let got = trial.read(&y)?;
            trial.identical(&got, &alone);
            trial.refused(linear.activations(Activations::Native).run(stream, &shared, y.view_mut()), "not native");
        }
        trial.refused(shared.encode(stream, x.view().narrow(0, 0..1)?), "but the encoding is");
    }
    Ok(())
}

/// Weights far outside f16's range lose nothing to f16 arithmetic.
fn weight_range(trial: &mut Trial) -> Result<()> {
    for (format, scales) in [(Format::Q4_0, [1e-6, 1e5]), (Format::Q4K, [1e-4, 1e5]), (Format::Bf16, [1e-20, 1e20])] {
        for (scale, kind) in scales.into_iter().flat_map(|scale| [(scale, F16), (scale, BF16)]) {
            let known = Known::gaussian(trial, format, 64, 512, scale)?;
            [1, 4].into_iter().try_for_each(|m| known.check(trial, Call { y: DType::F32, ..Call::new(m, kind) }))?;
        }
    }
    Ok(())
}

/// Activations at either end of their type's range, and with neighbours far apart in size.
fn activation_range(trial: &mut Trial) -> Result<()> {
    let (n, k) = (64, 512);
    // gfx90a's matrix cores take f16's subnormals for zeros.
    let flushes = trial.stream.device().0.as_ref().is_some_and(|gpu| gpu.arch().name == "gfx90a");
    let least = if flushes { 1e-2 } else { 1e-6 };
    let ranges = [(BF16, [1e-30; 2]), (BF16, [1e30; 2]), (BF16, [1e-6, 1e6]), (F16, [least; 2]), (F16, [1e-2, 1e4])];
    for format in [Format::Q4K, Format::Q5_0] {
        let known = Known::gaussian(trial, format, n, k, 0.05)?;
        for ((kind, scales), m) in ranges.into_iter().flat_map(|range| [(range, 1), (range, 4)]) {
            let values = trial.random.gaussian(m * k, DType::F32).into_iter().enumerate();
            let x = round_all(kind.0, &Vec::from_iter(values.map(|(at, x)| x * scales[usize::from(at % 97 == 0)])));
            let y = known.times(trial, kind, &x)?;
            trial.close(&y, &reference(&x, &known.values, [m, n, k]), bound(format, kind, DType::F32));
        }
    }
    Ok(())
}

/// Huge activations that meet weights of zero leave the other terms their digits.
fn hidden_outliers(trial: &mut Trial) -> Result<()> {
    let (n, k) = (64, 512);
    let is_outlier = |at: usize| (at % k).is_multiple_of(97);
    for (format, kind) in [Format::Q4_0, Format::Q5_0, Format::Tq2_0].into_iter().flat_map(|it| [(it, BF16), (it, F16)])
    {
        let mut values = trial.random.gaussian(n * k, DType::F32);
        let mut x = trial.random.gaussian(k, kind.0);
        (0..n * k).filter(|&at| is_outlier(at)).for_each(|at| (values[at], x[at % k]) = (0.0, 8192.0));
        let mut blocks = vec![0; format.row_bytes(n * k)?];
        format.encode(&values, &mut blocks)?;
        let known = Known::from_blocks(trial, format, [n, k], &blocks)?;
        let y = known.times(trial, kind, &x)?;
        trial.close(&y, &reference(&x, &known.values, [1, n, k]), bound(format, kind, DType::F32));
    }
    Ok(())
}

/// One such block must cost the rest of the weight nothing.
fn huge_scale_over_zeros(trial: &mut Trial) -> Result<()> {
    for (scale, kind) in [(140, F16), (160, F16), (255, F16), (255, BF16), (255, INT8)] {
        let mut blocks = trial.random.encoded(Format::Mxfp4, 40 * 256, 0.05)?;
        blocks[..Format::Mxfp4.block_bytes()].fill(0);
        blocks[0] = scale;
        Known::from_blocks(trial, Format::Mxfp4, [40, 256], &blocks)?.check(trial, Call::new(4, kind))?;
    }
    Ok(())
}

/// Blocks of q4_0 with a scale of one.
fn q4_0(trial: &Trial, [n, k]: [usize; 2], value: impl Fn(usize, usize) -> i8) -> Result<Known> {
    let code = |at: usize| (value(at / k, at % k) + 8) as u8;
    let block =
        |b: usize| [0x00, 0x3C].into_iter().chain((32 * b..32 * b + 16).map(move |e| code(e) | code(e + 16) << 4));
    Known::from_blocks(trial, Format::Q4_0, [n, k], &(0..n * k / 32).flat_map(block).collect::<Vec<_>>())
}

/// Any mistake about the width of a wave or the layout of a tile moves a value.
fn identity(trial: &mut Trial) -> Result<()> {
    let x: Vec<f32> = (1..=64).map(|i| i as f32).collect();
    let y = q4_0(trial, [64, 64], |row, column| (row == column).into())?.times(trial, BF16, &x)?;
    trial.identical(&y, &x);
    Ok(())
}

/// The NaN just past the activations must not meet the tile's padding.
fn ragged_k(trial: &mut Trial) -> Result<()> {
    let ones = q4_0(trial, [1, 160], |_, _| 1)?;
    for (kind, m) in [BF16, F32, INT8].into_iter().flat_map(|kind| [(kind, 1), (kind, 40)]) {
        let y = ones.times(trial, kind, &vec![1.0; m * 160])?;
        trial.close(&y, &vec![160.0; m], 1e-6);
    }
    Ok(())
}

/// Neighbouring products at their extremes overflow a 16-bit sum.
fn extreme_codes(trial: &mut Trial) -> Result<()> {
    for (code, x, m) in [(-128i8, 127.0, 1), (-128, -127.0, 20), (127, -127.0, 1), (127, 127.0, 20)] {
        let block = [&[0x00, 0x3C], &[code as u8; 32][..]].concat();
        let known = Known::from_blocks(trial, Format::Q8_0, [16, 256], &block.repeat(16 * 8))?;
        let y = known.times(trial, INT8, &vec![x; m * 256])?;
        trial.identical(&y, &vec![256.0 * f32::from(code) * x; m * 16]);
    }
    Ok(())
}

fn nan_stays_in_its_row(trial: &mut Trial) -> Result<()> {
    let (n, k) = (40, 512);
    let known = Known::gaussian(trial, Format::Q4K, n, k, 0.05)?;
    for (kind, m) in [BF16, INT8].into_iter().flat_map(|kind| [(kind, 4), (kind, 70)]) {
        let mut x = trial.random.gaussian(m * k, kind.0);
        let want = reference(&x, &known.values, [m, n, k]);
        (x[5], x[2 * k - 1]) = (f32::NAN, f32::INFINITY);
        let y = known.times(trial, kind, &x)?;
        trial.ensure(y[..2 * n].iter().all(|y| !y.is_finite()), || "a NaN or an infinity was lost".to_owned());
        trial.close(&y[2 * n..], &want[2 * n..], bound(Format::Q4K, kind, DType::F32));
        for alone in x.chunks(k).take(2) {
            let y = known.times(trial, kind, alone)?;
            trial.ensure(y.iter().all(|y| !y.is_finite()), || "a single token's was lost".to_owned());
        }
    }
    Ok(())
}

fn scratch_under_a_graph(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let known = Known::gaussian(trial, Format::Q4K, 32, 256, 0.05)?;
    let (values, x) = trial.gaussian(DType::F32, &[1, 256], Placement::Plain)?;
    let mut y = trial.output(DType::F32, &[1, 32], Placement::Plain)?;
    let linear = Linear::new(&known.weight).activations(Activations::Int8);
    let graph = stream.capture(|| linear.run(stream, x.view(), y.view_mut()))?;
    let direct = known.times(trial, INT8, &values)?;
    known.check(trial, Call::new(3000, INT8))?;
    drop((known, x));
    let squatter = trial.output(DType::F32, &[1024], Placement::Plain)?;
    trial.refused(stream.device().stream()?.replay(&graph), "another stream");
    stream.replay(&graph)?;
    let (replayed, untouched) = (trial.read(&y)?, trial.read(&squatter)?);
    trial.identical(&replayed, &direct);
    trial.ensure(untouched.iter().all(|value| value.is_nan()), || "the graph wrote to freed memory".to_owned());
    Ok(())
}

/// Each call reads what the last wrote and overwrites what it read, so an access ahead of the wait changes the result.
fn dependent_calls(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let size = 2048;
    let weight = Known::gaussian(trial, Format::Q4K, size, size, (size as f32).sqrt().recip())?.weight;
    for (m, activations) in [1, 16, 64, 600].into_iter().flat_map(|m| [(m, BF16.1), (m, INT8.1)]) {
        trial.context(format!("M = {m}, {activations}"));
        let start = trial.random.gaussian(m * size, DType::Bf16);
        let new = || Tensor::from_f32(stream, DType::Bf16, &start, [m, size]);
        let chain = |mut x: Tensor, after_each: &dyn Fn() -> Result<()>| -> Result<Tensor> {
            let mut y = Tensor::zeros(stream, DType::Bf16, [m, size])?;
            for _ in 0..20 {
                Linear::new(&weight).activations(activations).run(stream, &x, &mut y)?;
                after_each()?;
                (x, y) = (y, x);
            }
            Ok(x)
        };
        let one_by_one = chain(new()?, &|| stream.synchronize())?;
        let mut x = Some(new()?);
        let graph = stream.capture(|| chain(x.take().expect("set"), &|| Ok(())).map(|last| x = Some(last)))?;
        stream.replay(&graph)?;
        trial.identical(&x.expect("set").view().to_f32_vec(stream)?, &one_by_one.view().to_f32_vec(stream)?);
    }
    Ok(())
}

/// The largest tiles and the most warps keep loads from shared memory waiting longest, which is when a slot that is
/// released too early gets overwritten under them.
fn busy_pipelines(trial: &mut Trial) -> Result<()> {
    let (m, n, k) = (256, 1536, 1024);
    let weight = Known::gaussian(trial, Format::F32, n, k, 0.03)?.weight;
    let (_, x) = trial.gaussian(DType::F16, &[m, k], Placement::Plain)?;
    let tiling = Some(Tiling::wgmma(128, 3, 1));
    let mut y = Tensor::zeros(trial.stream, DType::F32, [m, n])?;
    let mut first = None;
    for _ in 0..200 {
        Linear { tiling, ..Linear::new(&weight) }.run(trial.stream, x.view(), &mut y)?;
        let got = y.view().to_vec::<f32>(trial.stream)?;
        trial.identical(&got, first.get_or_insert_with(|| got.clone()));
    }
    Ok(())
}

/// More rows, and more tokens, than a grid's second dimension could count.
fn many_rows(trial: &mut Trial) -> Result<()> {
    Known::gaussian(trial, Format::Q8_0, 65_536 + 17, 32, 0.2)?.check(trial, Call::new(2, BF16))?;
    let known = Known::gaussian(trial, Format::Q8_0, 8, 32, 0.2)?;
    [BF16, INT8].into_iter().try_for_each(|kind| known.check(trial, Call::new(65_536 + 17, kind)))
}

/// The activations and the output each end past 2³¹ elements.
fn far_offsets(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let (n, k) = (64, 256);
    let known = Known::gaussian(trial, Format::Q4K, n, k, 0.06)?;
    for (m, stride) in [(16_385, 131_072), (3, 1 << 30)] {
        let last = trial.random.gaussian(k, DType::Bf16);
        let mut x = Tensor::zeros(stream, DType::Bf16, [m, stride])?;
        let mut y = Tensor::zeros(stream, DType::Bf16, [m, stride])?;
        x.view_mut().select(0, m - 1)?.narrow(0, 0..k)?.copy_from_f32(stream, &last)?;
        for kind @ (_, activations) in [BF16, INT8] {
            trial.context(format!("M = {m}, {activations}"));
            y.view_mut().select(0, m - 1)?.narrow(0, 0..n)?.copy_from_f32(stream, &vec![f32::NAN; n])?;
            let linear = Linear::new(&known.weight).activations(activations);
            linear.run(stream, x.view().narrow(1, 0..k)?, y.view_mut().narrow(1, 0..n)?)?;
            let got = y.view().select(0, m - 1)?.narrow(0, 0..n)?.to_f32_vec(stream)?;
            trial.close(&got, &reference(&last, &known.values, [1, n, k]), bound(Format::Q4K, kind, DType::Bf16));
        }
    }
    Ok(())
}
