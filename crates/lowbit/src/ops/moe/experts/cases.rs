use crate::ops::linear::cases::{BF16, F16, F32, INT8, Kind, any_kind, bound, dot};
use crate::ops::linear::gpu::Tiling;
use crate::testing::{Case, Needs, OTHER_GATES, Placement, Trial, far, gate_in_f64, sweep};
use crate::{Activations, DType, Encoded, ExpertLinear, Experts, Format, Gate, Result, Tensor, TensorData};

pub(crate) fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for &format in Format::ALL {
        cases.push(Case::new(format!("experts/{format}"), move |trial| both_ways(trial, format, BF16)));
        cases.push(
            Case::new(format!("experts/{format}/large"), move |trial| large(trial, format)).needs(Needs::Hardware),
        );
    }
    for (name, kind) in [("f16", F16), ("f32", F32), ("int8", INT8)] {
        cases.push(Case::new(format!("experts/q4_k/{name}"), move |trial| both_ways(trial, Format::Q4K, kind)));
    }
    for tiling in Tiling::routed_samples() {
        cases.push(
            Case::new(format!("experts/tiling/{tiling}"), move |trial| tiled(trial, tiling)).needs(tiling.needs()),
        );
    }
    for (name, gate) in OTHER_GATES {
        cases.push(Case::new(format!("experts/gate/{name}"), move |trial| with_gate(trial, gate)));
    }
    for tiling in Tiling::routed_samples() {
        let case = Case::new(format!("experts/bias/tiling/{tiling}"), move |trial| bias_tiled(trial, tiling));
        cases.push(case.needs(tiling.needs()));
    }
    cases.extend([
        Case::new("experts/bias/views", bias_views),
        Case::new("experts/bias/gpt-oss", gpt_oss).needs(Needs::Hardware),
        Case::new("experts/edge/ten-of-512", ten_of_512),
        sweep("experts", 5, anything),
        Case::new("experts/views", views),
        Case::new("experts/empty", empty),
        Case::new("experts/refusals", refusals),
        Case::new("experts/encoded", encoded),
        Case::new("experts/bad-id", bad_id),
        Case::new("experts/graph", graph).needs(Needs::Gpu),
        far("experts", far_offsets),
        Case::new("experts/equal-tokens", equal_tokens),
        Case::new("experts/edge/idle-expert", idle_expert),
        Case::new("experts/edge/most-experts", most_experts),
        Case::new("experts/edge/many-routes", many_routes).needs(Needs::Hardware),
    ]);
    cases
}

/// Experts on the device, with the exact values of their one or two parts.
struct Known {
    experts: Experts,
    parts: Vec<Vec<f32>>,
}

/// One call.
#[derive(Clone, Copy, Debug)]
struct Call {
    top: usize,
    /// Whether each route has a row of x.
    own_rows: bool,
    kind: Kind,
    placement: Placement,
    tiling: Option<Tiling>,
    gate: Gate,
    bias: Option<(DType, Placement)>,
}

impl Call {
    fn new(top: usize, kind: Kind) -> Self {
        Self { top, own_rows: false, kind, placement: Placement::Plain, tiling: None, gate: Gate::SwiGlu, bias: None }
    }
}

impl Known {
    /// K is rounded up to whole blocks.
    fn new(trial: &mut Trial, format: Format, [count, n, k]: [usize; 3], gated: bool) -> Result<Self> {
        let shape = [count, n, k.next_multiple_of(format.block_len())];
        let scale = (shape[2].max(1) as f32).sqrt().recip();
        let blocks = (0..=u8::from(gated)).map(|_| trial.random.encoded(format, shape.iter().product(), scale));
        let blocks = blocks.collect::<Result<Vec<_>>>()?;
        let parts = blocks.iter().map(|blocks| TensorData::new("experts", format, &shape, blocks));
        let parts = parts.collect::<Result<Vec<_>, _>>()?;
        let experts = match parts[..] {
            [gate, up] => Experts::load_gated(trial.stream, gate, up)?,
            _ => Experts::load(trial.stream, parts[0])?,
        };
        let is_whole = experts.to_blocks(trial.stream)? == blocks.concat();
        trial.ensure(is_whole, || format!("{experts:?} do not give their blocks back"));
        Ok(Self { experts, parts: parts.iter().map(TensorData::to_f32).collect() })
    }

    /// The rows of y, where `fan_out` routes share each row of `x`.
    fn reference(&self, x: &[f32], ids: &[u32], fan_out: usize) -> Vec<f64> {
        self.reference_with(Gate::SwiGlu, None, x, ids, fan_out)
    }

    fn reference_with(&self, gate: Gate, bias: Option<&[f32]>, x: &[f32], ids: &[u32], fan_out: usize) -> Vec<f64> {
        let n = self.experts.rows();
        let k = self.experts.columns();
        let output = |at: usize| {
            let x = &x[at / n / fan_out * k..][..k];
            let expert = ids[at / n] as usize;
            let projection = |part: usize| {
                let bias = bias.map_or(0.0, |bias| bias[(expert * self.parts.len() + part) * n + at % n]);
                dot(x, &self.parts[part][(expert * n + at % n) * k..][..k]) + f64::from(bias)
            };
            if self.experts.is_gated() { gate_in_f64(gate, projection(0), projection(1)) } else { projection(0) }
        };
        (0..ids.len() * n).map(output).collect()
    }

    /// Low ids are the likelier, so that the experts' shares differ widely.
    fn ids(&self, trial: &mut Trial, routes: usize) -> Vec<u32> {
        let mut draw = || trial.random.below(self.experts.count()) as u32;
        (0..routes).map(|_| draw().min(draw())).collect()
    }

    fn bound(&self, kind: Kind) -> f64 {
        // A gated result is the product of two.
        bound(self.experts.format(), kind, DType::F32) * self.parts.len() as f64
    }

    /// Makes the call twice on Gaussian inputs, and holds it against the reference and against itself.
    fn check(&self, trial: &mut Trial, ids: &[u32], call: Call) -> Result<()> {
        let tokens = ids.len() / call.top;
        let n = self.experts.rows();
        let k = self.experts.columns();
        trial.context(format!("{:?}, {tokens} tokens, {call:?}", self.experts));
        let x_shape: &[_] = if call.own_rows { &[tokens, call.top, k] } else { &[tokens, k] };
        let (values, x) = trial.gaussian(call.kind.0, x_shape, call.placement)?;
        let padded: Vec<u32> = ids.chunks(call.top).flat_map(|row| [row, &[u32::MAX]].concat()).collect();
        let padded = Tensor::from_slice(trial.stream, &padded, [tokens, call.top + 1])?;
        let count = self.experts.count();
        let bias_shape: &[_] = if self.experts.is_gated() { &[count, 2, n] } else { &[count, n] };
        let bias = call.bias.map(|(dtype, placement)| trial.gaussian(dtype, bias_shape, placement)).transpose()?;
        let op = ExpertLinear {
            tiling: call.tiling,
            bias: bias.as_ref().map(|(_, bias)| bias.view()),
            ..ExpertLinear::new(&self.experts).activations(call.kind.1).gate(call.gate)
        };
        let mut run = || {
            let mut y = trial.output(call.kind.0, &[tokens, call.top, n], call.placement)?;
            op.run(trial.stream, x.view(), padded.view().narrow(1, 0..call.top)?, y.view_mut())?;
            trial.read(&y)
        };
        let (first, second) = (run()?, run()?);
        let bias = bias.as_ref().map(|(values, _)| &values[..]);
        let want = self.reference_with(call.gate, bias, &values, ids, if call.own_rows { 1 } else { call.top });
        trial.close(&first, &want, self.bound(call.kind));
        trial.identical(&second, &first);
        Ok(())
    }
}

fn anything(trial: &mut Trial) -> Result<()> {
    let format = trial.random.pick(Format::ALL);
    let kind = any_kind(trial, format);
    let random = &mut trial.random;
    let (count, top, tokens) = (random.size(40), random.size(8), random.size(150));
    let shape = [count, 256 / (top * tokens) + random.size(150), 16 + random.size(1000)];
    let gated = random.below(2) == 0;
    let own_rows = random.below(2) == 0;
    let placement = random.placement();
    // The routes of all tokens must be one run of rows.
    let placement = if placement == Placement::Transposed { Placement::Odd } else { placement };
    let known = Known::new(trial, format, shape, gated)?;
    let ids = known.ids(trial, tokens * top);
    known.check(trial, &ids, Call { own_rows, placement, ..Call::new(top, kind) })
}

/// One token takes the indexed matmul, and many the grouped one.
fn both_ways(trial: &mut Trial, format: Format, kind: Kind) -> Result<()> {
    for gated in [false, true] {
        let known = Known::new(trial, format, [5, 43, 300], gated)?;
        for tokens in [1, 23] {
            let ids = known.ids(trial, 2 * tokens);
            known.check(trial, &ids, Call { own_rows: !gated, ..Call::new(2, kind) })?;
        }
    }
    Ok(())
}

/// Enough tokens an expert for the widest tilings.
fn large(trial: &mut Trial, format: Format) -> Result<()> {
    let known = Known::new(trial, format, [3, 136, 512], true)?;
    [100, 800].into_iter().try_for_each(|tokens| {
        let ids = known.ids(trial, 2 * tokens);
        known.check(trial, &ids, Call::new(2, F16))
    })
}

/// One kernel at one tiling. The experts' tokens reach each width of its instructions, and fill several of its work tiles.
fn tiled(trial: &mut Trial, tiling: Tiling) -> Result<()> {
    let format = trial.random.pick(&[Format::Q4_0, Format::Q8_0, Format::Q4K, Format::Q6K]);
    let tokens = tiling.tokens();
    let shares = [1, 0, tokens / 4, tokens / 4 + 1, tokens / 2 + 1, tokens, 2 * tokens + 3];
    let mut ids: Vec<u32> = (0..).zip(shares).flat_map(|(expert, share)| vec![expert; share]).collect();
    (1..ids.len()).for_each(|i| ids.swap(i, trial.random.below(i + 1)));
    let rows = if tiling.needs_tma() { 296 } else { 72 };
    for (n, k, gated) in [(rows, 800, false), (20, 32, true), (rows / 2, 2336, true)] {
        let call = Call { tiling: Some(tiling), ..Call::new(1, BF16) };
        Known::new(trial, format, [shares.len(), n, k], gated)?.check(trial, &ids, call)?;
    }
    Ok(())
}

fn with_gate(trial: &mut Trial, gate: Gate) -> Result<()> {
    let known = Known::new(trial, Format::Mxfp4, [5, 43, 288], true)?;
    for (tokens, bias) in [(2, None), (23, Some((DType::Bf16, Placement::Plain)))] {
        let ids = known.ids(trial, 2 * tokens);
        known.check(trial, &ids, Call { gate, bias, ..Call::new(2, BF16) })?;
    }
    Ok(())
}

fn bias_views(trial: &mut Trial) -> Result<()> {
    for gated in [false, true] {
        let known = Known::new(trial, Format::Mxfp4, [5, 43, 288], gated)?;
        for (placement, tokens) in Placement::ALL.into_iter().zip([2, 23].into_iter().cycle()) {
            let ids = known.ids(trial, 2 * tokens);
            let bias = Some((trial.random.pick(&DType::FLOATS), placement));
            known.check(trial, &ids, Call { bias, own_rows: !gated, ..Call::new(2, BF16) })?;
        }
    }
    Ok(())
}

/// The last expert's last work tile reaches past the end of the bias.
fn bias_tiled(trial: &mut Trial, tiling: Tiling) -> Result<()> {
    let ids = Vec::from_iter((0..tiling.tokens() as u32 + 5).map(|route| 2 - route.min(2)).chain([2]));
    let call = Call { tiling: Some(tiling), bias: Some((DType::F32, Placement::Plain)), ..Call::new(1, BF16) };
    Known::new(trial, Format::Mxfp4, [3, 75, 288], true)?.check(trial, &ids, Call { gate: GPT_OSS_GATE, ..call })
}

const GPT_OSS_GATE: Gate = Gate::ClampedSwiGlu { alpha: 1.702, limit: 7.0 };

/// Its experts are 2,880 square, which is no whole number of tiles along K. Here one side at a time has that size.
fn gpt_oss(trial: &mut Trial) -> Result<()> {
    let call = Call { bias: Some((DType::Bf16, Placement::Plain)), ..Call::new(4, BF16) };
    let gate_up = Known::new(trial, Format::Mxfp4, [32, 40, 2880], true)?;
    let down = Known::new(trial, Format::Mxfp4, [128, 2880, 32], false)?;
    for tokens in [1, 8, 300] {
        let ids = gate_up.ids(trial, 4 * tokens);
        gate_up.check(trial, &ids, Call { gate: GPT_OSS_GATE, ..call })?;
        let ids = down.ids(trial, 4 * tokens);
        down.check(trial, &ids, Call { own_rows: true, ..call })?;
    }
    Ok(())
}

/// Qwen3-Next's routing.
fn ten_of_512(trial: &mut Trial) -> Result<()> {
    let known = Known::new(trial, Format::Q4K, [512, 8, 256], true)?;
    [3, 30].into_iter().try_for_each(|tokens| {
        let ids = known.ids(trial, 10 * tokens);
        known.check(trial, &ids, Call::new(10, BF16))
    })
}

fn views(trial: &mut Trial) -> Result<()> {
    let known = Known::new(trial, Format::Q4K, [4, 24, 256], true)?;
    for (placement, tokens) in [Placement::Padded, Placement::Odd].into_iter().flat_map(|p| [(p, 1), (p, 9)]) {
        let ids = known.ids(trial, 3 * tokens);
        let own_rows = trial.random.pick(&[false, true]);
        known.check(trial, &ids, Call { placement, own_rows, ..Call::new(3, BF16) })?;
    }
    Ok(())
}

fn empty(trial: &mut Trial) -> Result<()> {
    for (tokens, n, k) in [(0, 5, 256), (3, 0, 256), (1, 5, 0), (20, 5, 0)] {
        let known = Known::new(trial, Format::Q4K, [3, n, k], false)?;
        let ids = known.ids(trial, 2 * tokens);
        known.check(trial, &ids, Call::new(2, BF16))?;
    }
    Ok(())
}

fn refusals(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let known = Known::new(trial, Format::Q8_0, [3, 4, 32], false)?;
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(stream, dtype, shape);
    let x = zeros(DType::F32, &[5, 32])?;
    let ids = zeros(DType::U32, &[5, 2])?;
    let mut y = zeros(DType::F32, &[5, 2, 4])?;
    let op = ExpertLinear::new(&known.experts);
    trial.refused(op.run(stream, &zeros(DType::F32, &[5, 33])?, &ids, &mut y), "32 columns");
    trial.refused(op.run(stream, &zeros(DType::F32, &[4, 32])?, &ids, &mut y), "but ids is [5, 2]");
    trial.refused(op.run(stream, &x, &zeros(DType::F32, &[5, 2])?, &mut y), "not u32");
    trial.refused(op.run(stream, &x, &zeros(DType::U32, &[10])?, &mut y), "not [T, top]");
    trial.refused(op.run(stream, &x, &ids, &mut zeros(DType::F32, &[5, 4])?), "y is [5, 4]");
    trial.refused(op.gate(Gate::GeGlu).run(stream, &x, &ids, &mut y), "nothing is gated");
    trial.refused(op.bias(&zeros(DType::F32, &[3, 2, 4])?).run(stream, &x, &ids, &mut y), "the experts need [3, 4]");
    trial.refused(op.bias(&zeros(DType::U32, &[3, 4])?).run(stream, &x, &ids, &mut y), "bias is u32");
    let data = |shape: &'static [usize]| TensorData::new("w", Format::F32, shape, &[]);
    trial.refused(Experts::load(stream, data(&[0, 4])?), "not [E, N, K]");
    trial.refused(Experts::load(stream, data(&[1025, 0, 4])?), "the limit is 1024");
    trial.refused(Experts::load_gated(stream, data(&[2, 0, 4])?, data(&[2, 0, 8])?), "[2, 0, 8]");
    Ok(())
}

/// Activations that are encoded ahead give the same bits.
fn encoded(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let known = Known::new(trial, Format::Q4K, [4, 24, 512], true)?;
    for tokens in [1, 9] {
        let ids = Tensor::from_slice(stream, &known.ids(trial, 2 * tokens), [tokens, 2])?;
        let (_, x) = trial.gaussian(DType::F32, &[tokens, 512], Placement::Plain)?;
        let mut shared = Encoded::zeros(stream, Activations::Int8, [tokens, 512])?;
        shared.encode(stream, x.view())?;
        let mut results = Vec::new();
        for x in [x.view().into(), crate::Input::from(&shared)] {
            let mut y = trial.output(DType::F32, &[tokens, 2, 24], Placement::Plain)?;
            ExpertLinear::new(&known.experts).activations(Activations::Int8).run(stream, x, &ids, y.view_mut())?;
            results.push(trial.read(&y)?);
        }
        trial.identical(&results[1], &results[0]);
    }
    Ok(())
}

fn bad_id(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let n = 24;
    let known = Known::new(trial, Format::Q4K, [4, 24, 256], false)?;
    for (tokens, skips) in [(1, false), (30, false), (1, true), (30, true)] {
        trial.context(format!("{tokens} tokens, skipping: {skips}"));
        let mut ids = known.ids(trial, 3 * tokens);
        let (values, x) = trial.gaussian(DType::Bf16, &[tokens, 256], Placement::Plain)?;
        let want = known.reference(&values, &ids, 3);
        ids[..2].copy_from_slice(&[4, u32::MAX]);
        let ids = Tensor::from_slice(stream, &ids, [tokens, 3])?;
        let mut y = trial.in_place(DType::Bf16, &[tokens, 3, n], Placement::Plain, &vec![7.0; want.len()])?;
        let op = ExpertLinear::new(&known.experts).activations(BF16.1);
        if skips {
            op.skip_absent().run(stream, x.view(), &ids, y.view_mut())?;
            stream.synchronize()?;
        } else {
            op.run(stream, x.view(), &ids, y.view_mut())?;
            trial.refused(stream.synchronize(), "an expert's id");
        }
        let got = trial.read(&y)?;
        trial.identical(&got[..2 * n], &vec![7.0; 2 * n]);
        trial.close(&got[2 * n..], &want[2 * n..], known.bound(BF16));
    }
    Ok(())
}

/// A replay routes by the ids of the moment.
fn graph(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let known = Known::new(trial, Format::Q4K, [6, 24, 256], true)?;
    for tokens in [1, 40] {
        let (values, x) = trial.gaussian(DType::Bf16, &[tokens, 256], Placement::Plain)?;
        let mut device_ids = Tensor::zeros(stream, DType::U32, [tokens, 2])?;
        let mut y = trial.output(DType::Bf16, &[tokens, 2, 24], Placement::Plain)?;
        let graph =
            stream.capture(|| ExpertLinear::new(&known.experts).run(stream, x.view(), &device_ids, y.view_mut()))?;
        for _ in 0..2 {
            let ids = known.ids(trial, 2 * tokens);
            device_ids.view_mut().copy_from_slice(stream, &ids)?;
            stream.replay(&graph)?;
            let got = trial.read(&y)?;
            trial.close(&got, &known.reference(&values, &ids, 2), known.bound(BF16));
        }
    }
    Ok(())
}

/// A GPU sorts an expert's routes in no fixed order, so a route's place must not change its bits.
fn equal_tokens(trial: &mut Trial) -> Result<()> {
    let (tokens, n, k) = (23, 24, 256);
    let known = Known::new(trial, Format::Q4K, [2, n, k], false)?;
    let ids = Tensor::from_slice(trial.stream, &vec![1u32; tokens], [tokens, 1])?;
    for (dtype, activations) in [F32, INT8] {
        let token = trial.random.gaussian(k, dtype);
        let x = trial.input(dtype, &[tokens, k], Placement::Plain, &token.repeat(tokens))?;
        let mut y = trial.output(DType::F32, &[tokens, 1, n], Placement::Plain)?;
        ExpertLinear::new(&known.experts).activations(activations).run(trial.stream, x.view(), &ids, y.view_mut())?;
        let got = trial.read(&y)?;
        trial.identical(&got, &got[..n].repeat(tokens));
    }
    Ok(())
}

fn idle_expert(trial: &mut Trial) -> Result<()> {
    let known = Known::new(trial, Format::Q4K, [2, 40, 256], false)?;
    [1, 20].into_iter().try_for_each(|tokens| known.check(trial, &vec![1; tokens], Call::new(1, BF16)))
}

fn most_experts(trial: &mut Trial) -> Result<()> {
    let ids: Vec<u32> = (0..600).map(|i| [0, 1023, 31, 32, 63, 64, 700][i % 7]).collect();
    Known::new(trial, Format::Q4K, [1024, 8, 256], false)?.check(trial, &ids, Call::new(4, BF16))
}

/// More routes than a grid's second dimension could count.
fn many_routes(trial: &mut Trial) -> Result<()> {
    let known = Known::new(trial, Format::Q8_0, [16, 24, 64], true)?;
    let ids = known.ids(trial, 8193 * 8);
    [BF16, INT8].into_iter().try_for_each(|kind| known.check(trial, &ids, Call::new(8, kind)))
}

fn far_offsets(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let known = Known::new(trial, Format::Q4K, [2, 24, 256], false)?;
    trial.far_as_alone([256, 24], &|x, y| {
        let tokens = x.shape()[0];
        let ids = Tensor::from_slice(stream, &vec![1u32; tokens], [tokens, 1])?;
        ExpertLinear::new(&known.experts).run(stream, x, &ids, y.reshape([tokens, 1, 24])?)
    })
}
