use rayon::prelude::*;

use crate::ops::attention::slots::cases::{Results, Sequence, Sequences, Subject};
use crate::testing::{Case, Fenced, Needs, Placement, Trial, bound, far, sweep};
use crate::{DType, Result, ShortConv, Slots, Stream, Tensor, View, ViewMut};

pub(crate) fn cases() -> Vec<Case> {
    let mut cases = vec![
        Case::new("short-conv/views", views),
        sweep("short-conv", 6, anything),
        Case::new("short-conv/refusals", refusals),
        Case::new("short-conv/edge/nan-stays-in-its-rows", nan_stays_in_its_rows),
        Case::new("short-conv/large", large).needs(Needs::Hardware),
        Case::new("short-conv/cpu/pieces", |trial| SUBJECT.pieces(trial)).needs(Needs::Instructions("portable")),
        far("short-conv", far_offsets),
    ];
    cases.extend(
        DType::FLOATS.map(|dtype| Case::new(format!("short-conv/{dtype}"), move |trial| lengths(trial, dtype))),
    );
    cases.extend(SUBJECT.cases("short-conv"));
    cases
}

const SUBJECT: Subject = Subject { width: 24, state_len: 3 * 24, run: run_subject };

fn run_subject(stream: &Stream, slots: Slots, [x, weights]: [View; 2], state: ViewMut, out: ViewMut) -> Result<()> {
    let shape = [state.shape()[0], 3, 24];
    ShortConv::new(weights.reshape([24, 4])?).silu().run(stream, slots, x, state.reshape(shape)?, out)
}

// The places of a call's operands in its lists.
const X: usize = 0;
const WEIGHT: usize = 1;
const STATE: usize = 2;
const BIAS: usize = 3;
const INPUT_GATE: usize = 4;
const OUTPUT_GATE: usize = 5;
const OUT: usize = 6;

#[derive(Clone, Debug)]
pub(super) struct Call {
    pub batch: Sequences,
    pub channels: usize,
    pub width: usize,
    pub silu: bool,
    /// The bias and the gates may be absent.
    pub operands: [Option<(DType, Placement)>; 7],
}

fn or(values: &[f32], index: usize, absent: f64) -> f64 {
    values.get(index).map_or(absent, |&value| value.into())
}

impl Call {
    /// As in Qwen 3.5.
    pub fn new(dtype: DType, batch: Sequences, channels: usize) -> Self {
        let (tokens, constants) = (Some((dtype, Placement::Plain)), Some((DType::F32, Placement::Plain)));
        Self {
            batch,
            channels,
            width: 4,
            silu: true,
            operands: [tokens, constants, constants, None, None, None, tokens],
        }
    }

    /// As in LFM2.
    fn gated(mut self) -> Self {
        self.operands[BIAS] = self.operands[WEIGHT];
        (self.operands[INPUT_GATE], self.operands[OUTPUT_GATE]) = (self.operands[X], self.operands[X]);
        Self { width: 3, silu: false, ..self }
    }

    pub fn shape(&self, operand: usize) -> Vec<usize> {
        match operand {
            WEIGHT => vec![self.channels, self.width],
            STATE => vec![self.batch.capacity, self.width - 1, self.channels],
            BIAS => vec![self.channels],
            _ => vec![self.batch.tokens, self.channels],
        }
    }

    /// A sequence's input with this number, where the oldest in its state is the first. What is absent has no values.
    fn input(&self, values: &[Vec<f32>], (tokens, slot): &Sequence, number: usize, channel: usize) -> f64 {
        let kept = self.width - 1;
        if number < kept {
            return values[STATE][(slot * kept + number) * self.channels + channel].into();
        }
        let place = (tokens.start + number - kept) * self.channels + channel;
        f64::from(values[X][place]) * or(&values[INPUT_GATE], place, 1.0)
    }

    pub fn output(&self, values: &[Vec<f32>], token: usize, channel: usize) -> f64 {
        let Some(sequence) = self.batch.sequence_of(token) else { return 0.0 };
        let weights = values[WEIGHT][channel * self.width..][..self.width].iter().zip(token - sequence.0.start..);
        let terms = weights.map(|(&weight, number)| f64::from(weight) * self.input(values, &sequence, number, channel));
        let sum = terms.sum::<f64>() + or(&values[BIAS], channel, 0.0);
        let activated = if self.silu { sum / (1.0 + (-sum).exp()) } else { sum };
        activated * or(&values[OUTPUT_GATE], token * self.channels + channel, 1.0)
    }

    fn reference(&self, values: &[Vec<f32>]) -> Results<f64> {
        let channels = self.channels;
        let out = (0..self.batch.tokens * channels).into_par_iter();
        let out = out.map(|place| self.output(values, place / channels, place % channels)).collect();
        let mut state = Vec::from_iter(values[STATE].iter().map(|&value| f64::from(value)));
        let slot_len = (self.width - 1) * channels;
        for sequence @ (tokens, slot) in &Vec::from_iter(self.batch.iter()) {
            for (place, kept) in state[slot * slot_len..][..slot_len].iter_mut().enumerate() {
                *kept = self.input(values, sequence, tokens.len() + place / channels, place % channels);
            }
        }
        [out, state]
    }

    /// The output and the state, from Gaussian inputs as `change` leaves them, and then the reference's.
    fn run(&self, trial: &mut Trial, change: impl FnOnce(&mut [Vec<f32>])) -> Result<(Results<f32>, Results<f64>)> {
        trial.context(format!("{self:?}"));
        let stream = trial.stream;
        let mut values = Vec::from_iter((0..OUT).map(|i| match self.operands[i] {
            Some((dtype, _)) => trial.random.gaussian(self.shape(i).iter().product(), dtype),
            None => Vec::new(),
        }));
        change(&mut values);
        let input = |i: usize| self.operands[i].map(|(dtype, at)| trial.input(dtype, &self.shape(i), at, &values[i]));
        let [bias, input_gate, output_gate] = [BIAS, INPUT_GATE, OUTPUT_GATE].map(|i| input(i).transpose());
        let (bias, input_gate, output_gate) = (bias?, input_gate?, output_gate?);
        let [x, weight] = [X, WEIGHT].map(|i| input(i).expect("every call has it"));
        let (x, weight) = (x?, weight?);
        let [(_, state_placement), (dtype, placement)] = [STATE, OUT].map(|i| self.operands[i].expect("as above"));
        let mut state = trial.in_place(DType::F32, &self.shape(STATE), state_placement, &values[STATE])?;
        let mut out = trial.output(dtype, &self.shape(OUT), placement)?;

        let op = ShortConv {
            weight: weight.view(),
            bias: bias.as_ref().map(Fenced::view),
            silu: self.silu,
            input_gate: input_gate.as_ref().map(Fenced::view),
            output_gate: output_gate.as_ref().map(Fenced::view),
        };
        op.run(stream, self.batch.on(stream)?.slots(), x.view(), state.view_mut(), out.view_mut())?;
        let got = [trial.read(&out)?, trial.read(&state)?];
        Ok((got, if trial.random.hollow { Results::default() } else { self.reference(&values) }))
    }

    fn check(&self, trial: &mut Trial) -> Result<()> {
        let (got, want) = self.run(trial, |_| ())?;
        trial.close(&got[0], &want[0], bound(&Vec::from_iter(self.operands[OUT].map(|(dtype, _)| dtype))));
        trial.close(&got[1], &want[1], bound(&[DType::F32]));
        Ok(())
    }
}

/// Sequences that are shorter than the state, and on each side of a run's length.
fn lengths(trial: &mut Trial, dtype: DType) -> Result<()> {
    let ragged = Sequences::of(&[2, 0, 9, 1, 8, 3, 21, 10]).with_padding(7);
    for batch in [Sequences::of(&[]), Sequences::of(&[0; 2]), Sequences::of(&[1; 3]).with_padding(0), ragged] {
        Call::new(dtype, batch.clone(), 1040).check(trial)?;
        Call::new(dtype, batch, 40).gated().check(trial)?;
    }
    Ok(())
}

fn large(trial: &mut Trial) -> Result<()> {
    Call::new(DType::Bf16, Sequences::of(&[1500, 1, 700]), 4096).check(trial)?;
    Call::new(DType::F16, Sequences::of(&[1; 65_536 + 17]), 8).gated().check(trial)
}

fn views(trial: &mut Trial) -> Result<()> {
    for width in [1, 2, 8, 2, 8] {
        let random = &mut trial.random;
        let mut operands = [(); 7].map(|()| Some((random.pick(&DType::FLOATS), random.pick(&Placement::ALL))));
        operands[STATE] = Some((DType::F32, random.pick(&Placement::ALL)));
        operands[random.pick(&[BIAS, INPUT_GATE, OUTPUT_GATE])] = None;
        Call { batch: Sequences::of(&[11, 3]), channels: 21, width, silu: true, operands }.check(trial)?;
    }
    Ok(())
}

fn anything(trial: &mut Trial) -> Result<()> {
    let random = &mut trial.random;
    let dtype = random.pick(&DType::FLOATS);
    let mut operands = [(); 7].map(|()| Some((dtype, random.placement())));
    operands[STATE] = Some((DType::F32, random.placement()));
    for optional in [BIAS, INPUT_GATE, OUTPUT_GATE] {
        operands[optional] = random.pick(&[operands[optional], None]);
    }
    let channels = random.size(300) * random.pick(&[1, 8, 8]);
    let silu = random.below(2) == 0;
    Call { batch: Sequences::any(random, 100), channels, width: 1 + random.below(8), silu, operands }.check(trial)
}

/// A bad input spoils the tokens of its own sequence that reach back to it.
fn nan_stays_in_its_rows(trial: &mut Trial) -> Result<()> {
    let call = Call::new(DType::Bf16, Sequences::of(&[12, 12]), 16);
    let (got, want) = call.run(trial, |values| (values[X][2 * 16], values[X][10 * 16]) = (f32::NAN, f32::NAN))?;
    trial.confined(&got[0], &want[0], 16, |token| matches!(token, 2..6 | 10..12), bound(&[DType::Bf16]));
    Ok(())
}

fn refusals(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let zeros = |shape: &[usize]| Tensor::zeros(stream, DType::F32, shape);
    let slot = Tensor::zeros(stream, DType::U32, [1])?;
    let run = |op: ShortConv, x: &[usize], state: &[usize]| {
        op.run(stream, Slots::new(&slot), &zeros(x)?, &mut zeros(state)?, &mut zeros(x)?)
    };
    let weight = zeros(&[5, 4])?;
    let op = ShortConv::new(&weight);
    trial.refused(run(op, &[1, 2, 5], &[1, 3, 5]), "x is [1, 2, 5], not [tokens, channels]");
    trial.refused(run(op, &[2, 6], &[1, 3, 6]), "the weight is [5, 4], not [6, width]");
    trial.refused(run(op, &[2, 5], &[1, 4, 5]), "state is [1, 4, 5], not [slots, 3, 5]");
    trial.refused(run(op, &[2, 5], &[]), "state is [], not");
    for (op, cause) in [
        (op.bias(&weight), "the bias is [5, 4], not [5]"),
        (op.input_gate(&weight), "the input gate is [5, 4], but x is [2, 5]"),
        (op.output_gate(&slot), "the output gate is u32"),
        (ShortConv::new(&zeros(&[5, 0])?), "the width is 0"),
        (ShortConv::new(&zeros(&[5, 9])?), "the width is 9"),
    ] {
        trial.refused(run(op, &[2, 5], &[1, 3, 5]), cause);
    }
    trial.refuses_the_host(&[5, 4], |weight| run(ShortConv::new(weight), &[2, 5], &[1, 3, 5]))
}

/// The tokens before the last are zeros, like the state.
fn far_offsets(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let (_, weight) = trial.gaussian(DType::F32, &[32, 4], Placement::Plain)?;
    let slot = Tensor::zeros(stream, DType::U32, [1])?;
    trial.far_as_alone([32; 2], &|x, out| {
        let mut state = Tensor::zeros(stream, DType::F32, [1, 3, 32])?;
        ShortConv::new(weight.view()).run(stream, Slots::new(&slot), x, &mut state, out)
    })
}
