mod cpu;
mod edge;
mod hadamard;
pub(crate) mod producer;
pub(crate) mod prologue;
mod reference;

use std::collections::BTreeSet;

use self::reference::Call;
pub(crate) use self::reference::{BF16, F16, F32, INT8, Kind, Known, bound, dot, reference};
use super::gpu::Tiling;
use crate::testing::{Case, Needs, OTHER_GATES, Placement, Trial, far, gate_in_f64, sweep};
use crate::{
    Activations, DType, Device, Encoded, Format, Gate, Linear, MergedLinear, Result, Tensor, TensorData, Weight,
};

pub(crate) fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for &format in Format::ALL {
        for kind @ (dtype, activations) in [BF16, F16, F32, INT8] {
            let name = format!("linear/{format}/{}", if kind == INT8 { "int8" } else { dtype.name() });
            if format.has_integer_codes() || activations != Activations::Int8 {
                cases.push(Case::new(&name, move |trial| small(trial, format, kind)));
                cases.push(Case::new(name + "/large", move |trial| large(trial, format, kind)).needs(Needs::Hardware));
            }
        }
    }
    for &format in Format::ALL {
        cases.push(Case::new(format!("linear/{format}/exact"), move |trial| exact(trial, format)));
    }
    for tiling in Tiling::samples() {
        cases.push(
            Case::new(format!("linear/tiling/{tiling}"), move |trial| tiled(trial, tiling)).needs(tiling.needs()),
        );
    }
    for (name, gate) in OTHER_GATES {
        cases.push(Case::new(format!("linear/gate/{name}"), move |trial| gated(trial, gate, [40, 512], &[1, 40])));
    }
    cases.extend([
        Case::new("linear/gate/large", |trial| gated(trial, Gate::GeGlu, [2056, 1024], &[1, 24, 700]))
            .needs(Needs::Hardware),
        Case::new("linear/gated", |trial| gated(trial, Gate::SwiGlu, [40, 512], &[1, 40])),
        Case::new("linear/gated/large", |trial| gated(trial, Gate::SwiGlu, [2056, 1024], &[1, 8, 24, 64, 700, 1100]))
            .needs(Needs::Hardware),
        Case::new("linear/output-layer", output_layer).needs(Needs::Hardware).needs(Needs::Gpu),
        sweep("linear", 30, anything),
        Case::new("linear/skinny", skinny),
        Case::new("linear/views", views),
        Case::new("linear/empty", empty),
        Case::new("linear/refusals", refusals),
        Case::new("linear/encoded", encoded),
        Case::new("linear/one-token", one_token),
        Case::new("linear/weight-range", edge::weight_range),
        Case::new("linear/activation-range", edge::activation_range),
        Case::new("linear/edge/huge-scale-over-zeros", edge::huge_scale_over_zeros),
        Case::new("linear/edge/hidden-outliers", edge::hidden_outliers),
        Case::new("linear/edge/identity", edge::identity),
        Case::new("linear/edge/ragged-k", edge::ragged_k),
        Case::new("linear/edge/extreme-codes", edge::extreme_codes),
        Case::new("linear/edge/nan-stays-in-its-row", edge::nan_stays_in_its_row),
        Case::new("linear/edge/scratch-under-a-graph", edge::scratch_under_a_graph).needs(Needs::Gpu),
        Case::new("linear/edge/dependent-calls", edge::dependent_calls).needs(Needs::Gpu).needs(Needs::Hardware),
        Case::new("linear/edge/busy-pipelines", edge::busy_pipelines).needs(Needs::Wgmma),
        Case::new("linear/edge/shared-tokens", edge::shared_tokens).needs(Needs::Wgmma),
        Case::new("linear/edge/many-rows", edge::many_rows).needs(Needs::Hardware),
        far("linear", far_offsets),
    ]);
    cases.extend(cpu::cases());
    cases.extend(hadamard::cases());
    cases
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

/// The same for the logits of a batch, with enough rows for the tiling that is made for those.
fn output_layer(trial: &mut Trial) -> Result<()> {
    let known = Known::gaussian(trial, Format::Q6K, 26_001, 768, 0.04)?;
    [33, 70].into_iter().try_for_each(|m| known.check(trial, Call { y: DType::F32, exact: true, ..Call::new(m, F16) }))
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
    trial.random.pick(&[BF16, F16, F32, INT8][..if format.has_integer_codes() { 4 } else { 3 }])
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
    // With int8, a step's offsets are gathered from the tiling's slices.
    if !tiling.needs_tma() {
        let call = Call { tiling: Some(tiling), ..Call::new(tokens + 3, (DType::F16, Activations::Int8)) };
        Known::gaussian(trial, Format::Q4_1, 140, 1184, 0.03)?.check(trial, call)?;
    }
    Ok(())
}

/// A GPU loads one token in a way of its own, and rounds it to int8 within the main loop.
fn one_token(trial: &mut Trial) -> Result<()> {
    for format in [Format::Q4_1, Format::Q8_0, Format::Iq2Xs, Format::Tq1_0] {
        let known = Known::gaussian(trial, format, 300, 2336, 0.03)?;
        known.check(trial, Call::new(1, BF16))?;
        known.check(trial, Call::new(1, (DType::F16, Activations::Int8)))?;
        let x = trial.random.gaussian(known.weight.columns(), DType::Bf16);
        let (in_the_loop, before_it) =
            (known.times(trial, (DType::Bf16, Activations::Int8), &x)?, known.times(trial, INT8, &x)?);
        trial.identical(&in_the_loop, &before_it);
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
fn gated(trial: &mut Trial, function: Gate, [n, k]: [usize; 2], tokens: &[usize]) -> Result<()> {
    let stream = trial.stream;
    let format = Format::Q4K;
    let blocks = [trial.random.encoded(format, n * k, 0.05)?, trial.random.encoded(format, n * k, 0.05)?];
    let [gate, up] = blocks.each_ref().map(|blocks| TensorData::new("weight", format, &[n, k], blocks));
    let gate = gate?;
    let up = up?;
    let weight = Weight::load_gated(stream, gate, up)?;
    let linear = Linear::new(&weight).activations(Activations::Native).gate(function);
    for (m, tiling) in tokens.iter().map(|&m| (m, None)).chain([(3, Some(Tiling::SplitK { slices: 2 }))]) {
        let linear = Linear { tiling, ..linear };
        // On Hopper, TMA stores a plain output of so many tokens.
        let placement = if m > 1024 { Placement::Plain } else { trial.random.pick(&Placement::ALL) };
        trial.context(format!("M = {m}, {placement:?}"));
        let (values, x) = trial.gaussian(DType::F16, &[m, k], Placement::Plain)?;
        let got = trial.twice((DType::F16, &[m, n], placement), |y| linear.run(stream, x.view(), y))?;
        let [gates, ups] = [gate, up].map(|part| reference(&values, &part.to_f32(), [m, n, k]));
        let want = gates.iter().zip(ups).map(|(&gate, up)| gate_in_f64(function, gate, up));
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
    trial.refused(linear.gate(Gate::GeGlu).run(stream, &x, &mut y), "nothing is gated");
    trial.refused(MergedLinear::new(&[linear]).gate(Gate::GeGlu).run(stream, &x, &mut y), "nothing is gated");
    trial.refused(linear.activations(Activations::Int8).run(stream, &x, &mut y), "block format");
    let fp8 = Known::gaussian(trial, Format::Fp8, 4, 64, 1.0)?.weight;
    let int8_by_fp8 = Linear::new(&fp8).activations(Activations::Int8);
    trial.refused(int8_by_fp8.run(stream, &zeros(DType::F32, &[2, 64])?, &mut y), "integer codes");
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
    for (m, placement) in [(3, Placement::Plain), (24, Placement::Plain), (70, Placement::Odd)] {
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
            trial.close(&got, &known.reference(trial, &last, 1), bound(Format::Q4K, kind, DType::Bf16));
        }
    }
    Ok(())
}
