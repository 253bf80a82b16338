use rayon::prelude::*;

use crate::cpu::simd::Isa;
use crate::ops::attention::slots::cases::{Results, Sequence, Sequences, Subject};
use crate::testing::{Case, Needs, Placement, Random, Trial, bound, far, round_to, sweep};
use crate::{DType, DeltaRule, Result, Slots, Stream, Tensor, View, ViewMut};

const EPSILON: f32 = 1e-6;

pub(crate) fn cases() -> Vec<Case> {
    let mut cases = vec![
        Case::new("delta-rule/settings", settings),
        Case::new("delta-rule/views", views),
        Case::new("delta-rule/broadcast", broadcast),
        sweep("delta-rule", 4, anything),
        Case::new("delta-rule/refusals", refusals),
        Case::new("delta-rule/edge/nan-stays-in-its-rows", nan_stays_in_its_rows),
        Case::new("delta-rule/edge/similar-keys", similar_keys),
        Case::new("delta-rule/edge/magnitudes", magnitudes),
        Case::new("delta-rule/edge/many-sequences", many_sequences).needs(Needs::Hardware),
        far("delta-rule", far_offsets),
    ];
    for dtype in DType::FLOATS {
        cases.push(Case::new(format!("delta-rule/{dtype}"), move |trial| lengths(trial, dtype)));
        cases.push(Case::new(format!("delta-rule/large/{dtype}"), move |t| large(t, dtype)).needs(Needs::Hardware));
    }
    for isa in Isa::NAMES {
        let case = Case::new(format!("delta-rule/cpu/{isa}"), |trial| {
            lengths(trial, DType::F32)?;
            SUBJECT.pieces(trial)
        });
        cases.push(case.needs(Needs::Instructions(isa)));
    }
    cases.extend(SUBJECT.cases("delta-rule"));
    cases
}

/// Two value heads and one key head of 16, which are all cut from one row.
const SUBJECT: Subject = Subject { width: 32, state_len: 2 * 16 * 16, run: run_subject };

fn run_subject(stream: &Stream, slots: Slots, [x, weights]: [View; 2], state: ViewMut, out: ViewMut) -> Result<()> {
    let tokens = x.shape()[0];
    let v = x.reshape([tokens, 2, 16])?;
    let state_shape = [state.shape()[0], 2, 16, 16];
    let op = DeltaRule::new().l2_norm(EPSILON).gates(weights.narrow(0, 0..2)?, weights.narrow(0, 2..4)?);
    let (qkv, gates) = ((v.narrow(1, 0..1)?, v.narrow(1, 1..2)?, v), (v.select(2, 0)?, v.select(2, 1)?));
    op.run(stream, slots, qkv, gates, state.reshape(state_shape)?, out.reshape(v.shape())?)
}

// The places of a call's operands in its lists.
const Q: usize = 0;
const K: usize = 1;
const V: usize = 2;
const G: usize = 3;
const BETA: usize = 4;
const A: usize = 5;
const DT_BIAS: usize = 6;
pub(super) const STATE: usize = 7;
pub(super) const OUT: usize = 8;

type Values = [Vec<f32>; OUT];

#[derive(Clone, Debug)]
pub(super) struct Call {
    pub batch: Sequences,
    /// Of the keys and of the values.
    heads: [usize; 2],
    sizes: [usize; 2],
    scale: Option<f32>,
    normalizes: bool,
    has_gates: bool,
    tiled_heads: bool,
    pub operands: [(DType, Placement); OUT + 1],
}

impl Call {
    /// As in Qwen 3.5.
    pub fn new(dtype: DType, batch: Sequences, heads: [usize; 2], sizes: [usize; 2]) -> Self {
        let mut operands = [(dtype, Placement::Plain); OUT + 1];
        operands[A..=STATE].fill((DType::F32, Placement::Plain));
        Self { batch, heads, sizes, scale: None, normalizes: true, has_gates: true, tiled_heads: false, operands }
    }

    pub fn shape(&self, operand: usize) -> Vec<usize> {
        let Self { heads: [key_heads, heads], sizes: [dk, dv], .. } = *self;
        match operand {
            Q | K => vec![self.batch.tokens, key_heads, dk],
            G | BETA => vec![self.batch.tokens, heads],
            A | DT_BIAS => vec![heads],
            STATE => vec![self.batch.capacity, heads, dv, dk],
            _ => vec![self.batch.tokens, heads, dv],
        }
    }

    /// Inputs for which the rule is stable. The heads range from remembering a few tokens to thousands.
    pub fn values(&self, random: &mut Random) -> Values {
        let Self { heads: [_, heads], sizes: [dk, _], .. } = *self;
        let rate = |index: usize| -[0.002, 0.3, 0.03, 4.0][index % heads % 4];
        std::array::from_fn(|operand| {
            let noise = random.gaussian(self.shape(operand).iter().product(), DType::F32);
            let shaped = |(index, x): (usize, f32)| match operand {
                K if !self.normalizes => 0.6 * x / (dk as f32).sqrt(),
                G if !self.has_gates => rate(index) * x.abs(),
                BETA if !self.has_gates => 1.0 / (1.0 + x.exp()),
                A => rate(index),
                STATE => 0.3 * x,
                _ => x,
            };
            noise.into_iter().enumerate().map(|item| round_to(self.operands[operand].0, shaped(item))).collect()
        })
    }

    pub fn launch(
        &self,
        stream: &Stream,
        slots: Slots,
        inputs: [View; STATE],
        state: ViewMut,
        out: ViewMut,
    ) -> Result<()> {
        let [q, k, v, g, beta, a, dt_bias] = inputs;
        let op = DeltaRule {
            scale: self.scale,
            epsilon: self.normalizes.then_some(EPSILON),
            gates: self.has_gates.then_some([a, dt_bias]),
            tiled_heads: self.tiled_heads,
        };
        op.run(stream, slots, (q, k, v), (g, beta), state, out)
    }

    /// For one head of one sequence.
    pub fn reference_head(&self, values: &Values, (tokens, slot): Sequence, head: usize) -> Results<f64> {
        let Self { heads: [key_heads, heads], sizes: [dk, dv], .. } = *self;
        let key_head = if self.tiled_heads { head % key_heads } else { head / (heads / key_heads) };
        let item = |operand: usize, index: usize, len: usize| {
            Vec::from_iter(values[operand][index * len..][..len].iter().map(|&value| f64::from(value)))
        };
        let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
        let scale = self.scale.map_or(1.0 / (dk as f64).sqrt(), f64::from);
        let mut state = item(STATE, slot * heads + head, dv * dk);
        let mut out = Vec::new();
        for token in tokens {
            let [q, k] = [Q, K].map(|operand| {
                let vector = item(operand, token * key_heads + key_head, dk);
                let norm = if self.normalizes { (dot(&vector, &vector) + f64::from(EPSILON)).sqrt() } else { 1.0 };
                Vec::from_iter(vector.iter().map(|value| value / norm))
            });
            let [mut g, mut beta] = [G, BETA].map(|operand| f64::from(values[operand][token * heads + head]));
            if self.has_gates {
                g = f64::from(values[A][head]) * (g + f64::from(values[DT_BIAS][head])).exp().ln_1p();
                beta = 1.0 / (1.0 + (-beta).exp());
            }
            let decay = g.exp();
            for (row, value) in state.chunks_mut(dk).zip(item(V, token * heads + head, dv)) {
                row.iter_mut().for_each(|held| *held *= decay);
                let update = beta * (value - dot(row, &k));
                row.iter_mut().zip(&k).for_each(|(held, k)| *held += update * k);
                out.push(scale * dot(row, &q));
            }
        }
        [out, state]
    }

    fn reference(&self, values: &Values) -> Results<f64> {
        let Self { heads: [_, heads], sizes: [dk, dv], .. } = *self;
        let all = Vec::from_iter(self.batch.iter().flat_map(|own| (0..heads).map(move |head| (own.clone(), head))));
        let results: Vec<_> =
            all.par_iter().map(|(own, head)| self.reference_head(values, own.clone(), *head)).collect();
        let mut out = vec![0.0; self.batch.tokens * heads * dv];
        let mut state = Vec::from_iter(values[STATE].iter().map(|&value| f64::from(value)));
        for (((tokens, slot), head), [own_out, own_state]) in all.into_iter().zip(results) {
            for (token, row) in tokens.zip(own_out.chunks(dv)) {
                out[(token * heads + head) * dv..][..dv].copy_from_slice(row);
            }
            state[(slot * heads + head) * dv * dk..][..dv * dk].copy_from_slice(&own_state);
        }
        [out, state]
    }

    /// Matrix cores round to the type that q, k, v and the output share.
    fn bounds(&self) -> [f64; 2] {
        let dtype = self.operands[OUT].0;
        let is_shared = self.operands[Q..=V].iter().all(|operand| operand.0 == dtype);
        [bound(&[dtype]), bound(&[if is_shared && self.batch.longest >= 16 { dtype } else { DType::F32 }])]
    }

    /// The results on inputs as `change` leaves them, and the reference's.
    fn run(&self, trial: &mut Trial, change: impl FnOnce(&mut Values)) -> Result<(Results<f32>, Results<f64>)> {
        trial.context(format!("{self:?}"));
        let stream = trial.stream;
        let mut values = self.values(&mut trial.random);
        change(&mut values);
        for (values, (dtype, _)) in values.iter_mut().zip(self.operands) {
            values.iter_mut().for_each(|value| *value = round_to(dtype, *value));
        }
        let input = |i: usize| trial.input(self.operands[i].0, &self.shape(i), self.operands[i].1, &values[i]);
        let inputs = (0..STATE).map(input).collect::<Result<Vec<_>>>()?;
        let mut state = trial.in_place(DType::F32, &self.shape(STATE), self.operands[STATE].1, &values[STATE])?;
        let mut out = trial.output(self.operands[OUT].0, &self.shape(OUT), self.operands[OUT].1)?;
        let views = std::array::from_fn(|i| inputs[i].view());
        self.launch(stream, self.batch.on(stream)?.slots(), views, state.view_mut(), out.view_mut())?;
        let got = [trial.read(&out)?, trial.read(&state)?];
        // A survey computes nothing, so there is nothing to hold a reference against.
        Ok((got, if trial.random.hollow { Results::default() } else { self.reference(&values) }))
    }

    /// Each stretch of tokens counts alone, and so does each slot.
    fn check_with(&self, trial: &mut Trial, change: impl FnOnce(&mut Values)) -> Result<()> {
        let (got, want) = self.run(trial, change)?;
        let Self { heads: [_, heads], sizes: [dk, dv], .. } = *self;
        let stretch = self.batch.tokens.div_ceil(self.batch.tokens.div_ceil(64).max(1));
        for (i, len) in [stretch * heads * dv, heads * dv * dk].into_iter().enumerate() {
            let pairs = got[i].chunks(len.max(1)).zip(want[i].chunks(len.max(1)));
            pairs.for_each(|(got, want)| trial.close(got, want, self.bounds()[i]));
        }
        Ok(())
    }

    fn check(&self, trial: &mut Trial) -> Result<()> {
        self.check_with(trial, |_| ())
    }
}

/// Decode steps, a few tokens, and prompts on each side of a chunk's length.
fn lengths(trial: &mut Trial, dtype: DType) -> Result<()> {
    for (batch, heads, sizes) in [
        (Sequences::of(&[]), [1, 1], [8, 8]),
        (Sequences::of(&[0; 2]), [1, 1], [8, 8]),
        (Sequences::of(&[1; 3]).with_padding(1), [1, 2], [128, 128]),
        (Sequences::of(&[1; 2]), [1, 1], [24, 40]),
        (Sequences::of(&[9, 0, 2]), [2, 4], [24, 40]),
        (Sequences::of(&[16; 2]), [1, 1], [16, 24]),
        (Sequences::of(&[33, 1, 0, 5, 32]).with_padding(3), [1, 3], [72, 8]),
        (Sequences::of(&[95]), [1, 1], [128, 72]),
    ] {
        Call::new(dtype, batch, heads, sizes).check(trial)?;
    }
    Ok(())
}

fn large(trial: &mut Trial, dtype: DType) -> Result<()> {
    Call::new(dtype, Sequences::of(&[2100]), [1, 2], [128; 2]).check(trial)?;
    Call::new(dtype, Sequences::of(&[300, 1, 77]), [2, 6], [96, 256]).check(trial)
}

fn many_sequences(trial: &mut Trial) -> Result<()> {
    Call::new(DType::Bf16, Sequences::of(&[1; 65_536 + 17]), [1, 2], [8; 2]).check(trial)?;
    Call::new(DType::F16, Sequences::of(&[40; 100]), [2, 4], [16; 2]).check(trial)
}

fn settings(trial: &mut Trial) -> Result<()> {
    for len in [1, 3, 37] {
        let call = Call::new(DType::Bf16, Sequences::of(&[len]), [2, 4], [24, 16]);
        Call { tiled_heads: true, scale: Some(-3.0), ..call.clone() }.check(trial)?;
        Call { normalizes: false, has_gates: false, ..call }.check(trial)?;
    }
    Ok(())
}

fn views(trial: &mut Trial) -> Result<()> {
    for round in 0..6 {
        let mut call = Call::new(DType::Bf16, Sequences::of(&[19, 2]), [1, 2], [16, 24]);
        call.operands = call.operands.map(|_| (trial.random.pick(&DType::FLOATS), trial.random.pick(&Placement::ALL)));
        call.operands[STATE] = (DType::F32, Placement::ALL[1 + round % 3]);
        // Half the calls suit the matrix cores, unless for their state.
        if round % 2 == 0 {
            [Q, K, V, OUT].into_iter().for_each(|i| call.operands[i] = (DType::Bf16, Placement::Padded));
        }
        call.check(trial)?;
    }
    Ok(())
}

/// One key head that is repeated by its strides, which TMA cannot follow, is as good as one that is shared.
fn broadcast(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let call = Call::new(DType::Bf16, Sequences::of(&[50]), [1, 2], [32, 16]);
    let values = call.values(&mut trial.random);
    let tensor = |i: usize| Tensor::from_f32(stream, call.operands[i].0, &values[i], call.shape(i));
    let inputs = (0..STATE).map(tensor).collect::<Result<Vec<_>>>()?;
    let mut views: [View; STATE] = std::array::from_fn(|i| inputs[i].view());
    for operand in [Q, K] {
        views[operand] = views[operand].broadcast([50, 2, 32])?;
    }
    let got = trial.twice((DType::Bf16, &call.shape(OUT), Placement::Plain), |out| {
        call.launch(stream, call.batch.on(stream)?.slots(), views, tensor(STATE)?.view_mut(), out)
    })?;
    trial.close(&got, &call.reference(&values)[0], call.bounds()[0]);
    Ok(())
}

fn anything(trial: &mut Trial) -> Result<()> {
    let random = &mut trial.random;
    let key_heads = random.size(3);
    let heads = [key_heads, key_heads * random.size(4)];
    let sizes = [8 + 8 * random.below(16), 8 * random.size(32)];
    let mut call = Call::new(random.pick(&DType::FLOATS), Sequences::any(random, 200), heads, sizes);
    call.operands.iter_mut().for_each(|operand| operand.1 = random.placement());
    if random.below(2) == 0 {
        [Q, K, V, STATE, OUT].into_iter().for_each(|i| call.operands[i].1 = Placement::Padded);
    }
    [call.normalizes, call.has_gates, call.tiled_heads] = [(); 3].map(|()| random.below(3) > 0);
    call.check(trial)
}

/// A bad query spoils its own token, and anything else the tokens of its sequence from its own on.
fn nan_stays_in_its_rows(trial: &mut Trial) -> Result<()> {
    let nan = f32::NAN;
    for (dtype, operand, bad) in [
        (DType::Bf16, Q, nan),
        (DType::Bf16, K, nan),
        (DType::F16, K, f32::INFINITY),
        (DType::F16, V, nan),
        (DType::Bf16, V, f32::INFINITY),
        (DType::Bf16, G, nan),
        (DType::F16, BETA, nan),
        (DType::F32, K, nan),
    ] {
        // The bad token lies within the first sequence's only chunk, too.
        let call = Call::new(dtype, Sequences::of(&[10, 40, 3]), [1, 1], [24, 16]);
        let size = call.shape(operand)[1..].iter().product::<usize>();
        let (got, want) = call.run(trial, |values| values[operand][22 * size - 1] = bad)?;
        let spoiled = if operand == Q { 21..22 } else { 21..50 };
        trial.confined(&got[0], &want[0], 16, |token| spoiled.contains(&token), call.bounds()[0]);
        trial.confined(&got[1], &want[1], 16 * 24, |slot| slot == 2 && operand != Q, call.bounds()[1]);
    }
    Ok(())
}

/// Keys and queries that point nearly one way, with little decay and a large β. Each update then mostly undoes the last.
fn similar_keys(trial: &mut Trial) -> Result<()> {
    for dtype in DType::FLOATS {
        Call::new(dtype, Sequences::of(&[100]), [1, 1], [64, 32]).check_with(trial, |values| {
            for operand in [Q, K, BETA] {
                values[operand].iter_mut().for_each(|value| *value += 2.0);
            }
        })?;
    }
    Ok(())
}

/// Keys and queries from zero to f16's largest, a decay to nothing, and in bf16 values that are far outside f16's range.
fn magnitudes(trial: &mut Trial) -> Result<()> {
    for (dtype, value_scale) in [(DType::F16, 0.05), (DType::F16, 1e3), (DType::Bf16, 1e-12), (DType::Bf16, 1e12)] {
        let call = Call { has_gates: false, ..Call::new(dtype, Sequences::of(&[45]), [1, 1], [32, 16]) };
        call.check_with(trial, |values| {
            for operand in [Q, K] {
                let lengths = [0.0, 1e-4, 1.0, 1e4, 0.02].into_iter().cycle().skip(operand);
                for (vector, length) in values[operand].chunks_mut(32).zip(lengths) {
                    vector.iter_mut().for_each(|value| *value *= length);
                }
            }
            for operand in [V, STATE] {
                values[operand].iter_mut().for_each(|value| *value *= value_scale);
            }
            (values[G][20], values[G][23]) = (f32::NEG_INFINITY, -6e4);
        })?;
    }
    Ok(())
}

fn refusals(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let zeros = |shape: &[usize]| Tensor::zeros(stream, DType::F32, shape);
    let slot = Tensor::zeros(stream, DType::U32, [1])?;
    let run = |op: DeltaRule, [q, k, v, g, state]: [&[usize]; 5]| {
        let (qkv, gates) = ((&zeros(q)?, &zeros(k)?, &zeros(v)?), (&zeros(g)?, &zeros(g)?));
        op.run(stream, Slots::new(&slot), qkv, gates, &mut zeros(state)?, &mut zeros(v)?)
    };
    let good @ [q, _, v, g, state]: [&[usize]; 5] = [&[3, 2, 8], &[3, 2, 8], &[3, 4, 16], &[3, 4], &[1, 4, 16, 8]];
    let op = DeltaRule::new();
    let wrong: [([&[usize]; 5], _); 9] = [
        ([&[3, 8], q, v, g, state], "q is [3, 8], not [tokens, heads, d]"),
        ([q, &[3, 1, 8], v, g, state], "k is [3, 1, 8], but the others call for [3, 2, 8]"),
        ([q, q, &[2, 4, 16], g, state], "v is [2, 4, 16]"),
        ([q, q, v, &[3, 2], state], "g is [3, 2]"),
        ([q, q, v, g, &[1, 4, 8, 16]], "state is [1, 4, 8, 16], not [slots, 4, 16, 8]"),
        ([&[3, 3, 8], &[3, 3, 8], v, g, state], "3 key heads do not divide 4 value heads"),
        ([&[3, 0, 8], &[3, 0, 8], v, g, state], "0 key heads do not divide"),
        ([&[3, 2, 136], &[3, 2, 136], v, g, &[1, 4, 16, 136]], "the head size of the keys is 136"),
        ([q, q, &[3, 4, 12], g, &[1, 4, 12, 8]], "the head size of the values is 12"),
    ];
    for (shapes, cause) in wrong {
        trial.refused(run(op, shapes), cause);
    }
    let vector = zeros(&[4])?;
    trial.refused(run(op.scale(f32::NAN), good), "the scale is not finite");
    trial.refused(run(op.l2_norm(-1.0), good), "epsilon is -1");
    trial.refused(run(op.gates(&vector, &zeros(&[2])?), good), "dt_bias is [2]");
    trial.refuses_the_host(&[4], |a| run(op.gates(a, &vector), good))
}

/// The tokens before the last are zeros, which leave the state at zero.
fn far_offsets(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let slot = Tensor::zeros(stream, DType::U32, [1])?;
    let weights = Tensor::from_slice(stream, &[-0.5f32; 4], [4])?;
    trial.far_as_alone([SUBJECT.width; 2], &|x, out| {
        let mut state = Tensor::zeros(stream, DType::F32, [1, SUBJECT.state_len])?;
        run_subject(stream, Slots::new(&slot), [x, weights.view()], state.view_mut(), out)
    })
}
