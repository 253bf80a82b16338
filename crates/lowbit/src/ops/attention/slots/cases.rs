//! Batches for the cases of the recurrent ops, and the cases that all such ops share.

use std::ops::Range;

use crate::testing::{Case, Needs, Placement, Random, Trial};
use crate::{Binary, DType, Result, Slots, Stream, Tensor, View, ViewMut};

pub(crate) const PADDING: u32 = u32::MAX;

/// Its tokens and its slot.
pub(crate) type Sequence = (Range<usize>, usize);

/// A batch on the host.
#[derive(Clone, Debug)]
pub(crate) struct Sequences {
    pub slots: Vec<u32>,
    pub starts: Vec<u32>,
    /// Whether the op is given `starts`.
    pub is_ragged: bool,
    pub longest: usize,
    pub tokens: usize,
    /// The slots of the state.
    pub capacity: usize,
}

/// The same on a device.
pub(crate) struct OnDevice {
    slots: Tensor,
    ragged: Option<(Tensor, usize)>,
}

impl OnDevice {
    pub fn slots(&self) -> Slots<'_> {
        match &self.ragged {
            Some((starts, longest)) => Slots::new(&self.slots).starts(starts, *longest),
            None => Slots::new(&self.slots),
        }
    }
}

impl Sequences {
    /// Sequences of these lengths, which take the slots from the last one down, and leave the first.
    pub fn of(lens: &[usize]) -> Self {
        Self {
            slots: Vec::from_iter((1..=lens.len() as u32).rev()),
            starts: Vec::from_iter((0..=lens.len()).map(|i| lens[..i].iter().sum::<usize>() as u32)),
            is_ragged: lens.iter().any(|&len| len != lens[0]),
            longest: lens.iter().copied().max().unwrap_or(0),
            tokens: lens.iter().sum(),
            capacity: lens.len() + 1,
        }
    }

    pub fn with_padding(mut self, sequence: usize) -> Self {
        self.slots[sequence] = PADDING;
        self
    }

    /// Up to five sequences of up to `longest` tokens.
    pub fn any(random: &mut Random, longest: usize) -> Self {
        let count = random.size(5);
        let sequences = match random.below(3) {
            0 => Self::of(&vec![random.size(longest); count]),
            _ => Self::of(&Vec::from_iter((0..count).map(|_| random.size(longest + 1) - 1))),
        };
        if random.below(4) == 0 { sequences.with_padding(random.below(count)) } else { sequences }
    }

    pub fn on(&self, stream: &Stream) -> Result<OnDevice> {
        let starts = Tensor::from_slice(stream, &self.starts, [self.starts.len()])?;
        let slots = Tensor::from_slice(stream, &self.slots, [self.slots.len()])?;
        Ok(OnDevice { slots, ragged: self.is_ragged.then_some((starts, self.longest)) })
    }

    /// All but padding.
    pub fn iter(&self) -> impl Iterator<Item = Sequence> {
        (0..self.slots.len()).filter_map(|index| self.sequence(index))
    }

    /// None for padding.
    pub fn sequence_of(&self, token: usize) -> Option<Sequence> {
        self.sequence(self.starts.partition_point(|&start| start as usize <= token) - 1)
    }

    fn sequence(&self, index: usize) -> Option<Sequence> {
        let tokens = self.starts[index] as usize..self.starts[index + 1] as usize;
        (self.slots[index] != PADDING).then_some((tokens, self.slots[index] as usize))
    }
}

/// A recurrent op on the rows of one matrix, for the cases that do not care what it computes.
#[derive(Clone, Copy)]
pub(crate) struct Subject {
    /// The columns of its input, and of its output.
    pub width: usize,
    /// The values in a slot of its state.
    pub state_len: usize,
    /// From the input and [`WEIGHTS`] constants, with a state of `[slots, state_len]`, to the output.
    pub run: fn(&Stream, Slots, [View; 2], ViewMut, ViewMut) -> Result<()>,
}

/// An output and the state after it.
pub(crate) type Results<T = f32> = [Vec<T>; 2];

/// Where the output is not written, it keeps this.
const UNTOUCHED: f32 = 7.0;

const WEIGHTS: usize = 96;

/// They are negative, to suit a logarithm of a decay too.
fn weights(stream: &Stream) -> Result<Tensor> {
    Tensor::from_slice(stream, &Vec::from_iter((1..=WEIGHTS).map(|i| (i * i % 17) as f32 / -16.0)), [WEIGHTS])
}

impl Subject {
    pub fn cases(self, op: &str) -> [Case; 4] {
        [
            Case::new(format!("{op}/slots/out-of-range"), move |trial| self.out_of_range(trial)),
            Case::new(format!("{op}/slots/under-a-graph"), move |trial| self.under_a_graph(trial)).needs(Needs::Gpu),
            Case::new(format!("{op}/slots/just-written"), move |trial| self.just_written(trial)).needs(Needs::Gpu),
            Case::new(format!("{op}/slots/refusals"), move |trial| self.refusals(trial)),
        ]
    }

    /// Gives the error of a sequence that was out of range too. A slot lies within a longer row, as in an engine.
    fn results(
        &self,
        trial: &mut Trial,
        batch: &Sequences,
        [x, state]: &[Vec<f32>; 2],
    ) -> Result<(Results, Result<()>)> {
        let shape = [batch.tokens, self.width];
        let x = trial.input(DType::Bf16, &shape, Placement::Plain, x)?;
        let mut state = trial.in_place(DType::F32, &[batch.capacity, self.state_len], Placement::Padded, state)?;
        let mut out = trial.in_place(DType::Bf16, &shape, Placement::Plain, &vec![UNTOUCHED; shape[0] * shape[1]])?;
        let stream = trial.stream;
        let weights = weights(stream)?;
        (self.run)(stream, batch.on(stream)?.slots(), [x.view(), weights.view()], state.view_mut(), out.view_mut())?;
        let fault = stream.synchronize();
        Ok(([trial.read(&out)?, trial.read(&state)?], fault))
    }

    fn inputs(&self, trial: &mut Trial, batch: &Sequences) -> [Vec<f32>; 2] {
        [batch.tokens * self.width, batch.capacity * self.state_len].map(|len| trial.random.gaussian(len, DType::Bf16))
    }

    /// The second of two sequences is bad. It is as if it had no tokens, and is reported.
    fn out_of_range(&self, trial: &mut Trial) -> Result<()> {
        let step = Sequences::of(&[1; 2]);
        let inputs = self.inputs(trial, &step);
        let ([mut out, state], _) = self.results(trial, &step.clone().with_padding(1), &inputs)?;
        out[self.width..].fill(UNTOUCHED);
        let (got, fault) = self.results(trial, &Sequences { slots: vec![2, 3], ..step }, &inputs)?;
        trial.refused(fault, "slot of a recurrent state");
        trial.identical(&got.concat(), &[out, state].concat());

        for len in [2, 35] {
            let batch = Sequences { is_ragged: true, tokens: 2 * len + 1, ..Sequences::of(&[len; 2]) };
            let inputs = self.inputs(trial, &batch);
            let len = len as u32;
            let (want, fault) =
                self.results(trial, &Sequences { starts: vec![0, len, len], ..batch.clone() }, &inputs)?;
            fault?;
            let rest = &want[0][len as usize * self.width..];
            trial.ensure(rest.iter().all(|&value| value == UNTOUCHED), || "a token of no sequence was written".into());
            for (slot, end, cause) in [
                (3, 2 * len, "slot of a recurrent state"),
                (i32::MAX as u32, 2 * len, "slot of a recurrent state"),
                (1, len - 1, "start of a sequence's tokens"),
                (1, 2 * len + 1, "start of a sequence's tokens"),
                (1, u32::MAX, "start of a sequence's tokens"),
            ] {
                let bad = Sequences { slots: vec![2, slot], starts: vec![0, len, end], ..batch.clone() };
                trial.context(format!("{bad:?}"));
                let (got, fault) = self.results(trial, &bad, &inputs)?;
                trial.refused(fault, cause);
                trial.identical(&got.concat(), &want.concat());
            }
        }
        Ok(())
    }

    /// A replay follows the slots and the starts that its tensors hold then.
    fn under_a_graph(&self, trial: &mut Trial) -> Result<()> {
        let stream = trial.stream;
        let steps = [Sequences::of(&[1; 3]), Sequences::of(&[1; 3]).with_padding(1)];
        let prompts = [Sequences::of(&[33, 4, 0]), Sequences::of(&[2, 2, 33]).with_padding(0)];
        for batches in [steps, prompts] {
            let first = &batches[0];
            let [x, before] = self.inputs(trial, first);
            let input = Tensor::from_f32(stream, DType::Bf16, &x, [first.tokens, self.width])?;
            let mut state = Tensor::from_slice(stream, &before, [first.capacity, self.state_len])?;
            let mut out = Tensor::zeros(stream, DType::Bf16, [first.tokens, self.width])?;
            let mut held = first.on(stream)?;
            let weights = weights(stream)?;
            let views = [input.view(), weights.view()];
            let graph = stream.capture(|| (self.run)(stream, held.slots(), views, state.view_mut(), out.view_mut()))?;
            let mut inputs = [x, before];
            for batch in &batches {
                held.slots.view_mut().copy_from_slice(stream, &batch.slots)?;
                if let Some((starts, _)) = &mut held.ragged {
                    starts.view_mut().copy_from_slice(stream, &batch.starts)?;
                }
                stream.replay(&graph)?;
                let ([want, after], fault) = self.results(trial, batch, &inputs)?;
                fault?;
                trial.identical(&out.view().to_f32_vec(stream)?, &want);
                trial.identical(&state.view().to_f32_vec(stream)?, &after);
                inputs[1] = after;
            }
        }
        Ok(())
    }

    /// A decode step may start while the kernel that writes its slots still runs, and must not keep what it read then.
    fn just_written(&self, trial: &mut Trial) -> Result<()> {
        let stream = trial.stream;
        let batch = Sequences::of(&[1; 3]);
        let inputs = self.inputs(trial, &batch);
        let (want, fault) = self.results(trial, &batch, &inputs)?;
        fault?;
        let x = Tensor::from_f32(stream, DType::Bf16, &inputs[0], [batch.tokens, self.width])?;
        let mut state = Tensor::from_slice(stream, &inputs[1], [batch.capacity, self.state_len])?;
        let mut out = Tensor::zeros(stream, DType::Bf16, [batch.tokens, self.width])?;
        let mut slots = Tensor::from_slice(stream, &[0, PADDING, 3], [3])?;
        let (fresh, weights) = (batch.on(stream)?.slots, weights(stream)?);
        let graph = stream.capture(|| {
            Binary::Max.run(stream, &fresh, &fresh, &mut slots)?;
            (self.run)(stream, Slots::new(&slots), [x.view(), weights.view()], state.view_mut(), out.view_mut())
        })?;
        stream.replay(&graph)?;
        trial.identical(&[out.view().to_f32_vec(stream)?, state.view().to_f32_vec(stream)?].concat(), &want.concat());
        Ok(())
    }

    fn refusals(&self, trial: &mut Trial) -> Result<()> {
        let stream = trial.stream;
        let x = Tensor::zeros(stream, DType::F32, [3, self.width])?;
        let run = |slots: Slots, dtype| {
            let mut state = Tensor::zeros(stream, dtype, [2, self.state_len])?;
            let mut out = Tensor::zeros(stream, DType::F32, [3, self.width])?;
            (self.run)(stream, slots, [x.view(), weights(stream)?.view()], state.view_mut(), out.view_mut())
        };
        let indices = |shape: &[usize]| Tensor::zeros(stream, DType::U32, shape);
        let (one, two) = (indices(&[1])?, indices(&[2])?);
        trial.refused(run(Slots::new(&one), DType::F16), "state is f16, not f32");
        for (slots, cause) in [
            (Slots::new(&x), "slots is f32, not u32"),
            (Slots::new(&indices(&[1, 1])?), "slots is [1, 1], not [sequences]"),
            (Slots::new(&two), "2 sequences cannot share 3 tokens"),
            (Slots::new(&indices(&[0])?), "0 sequences cannot share 3 tokens"),
            (Slots::new(&two).starts(&two, 3), "starts is [2], not [3]"),
            (Slots::new(&one).starts(&two, 0), "given as 0 tokens"),
        ] {
            trial.refused(run(slots, DType::F32), cause);
        }
        if stream.device().kind() == crate::DeviceKind::Cpu {
            let starts = Tensor::from_slice(stream, &[0u32, 1, 3], [3])?;
            run(Slots::new(&two).starts(&starts, 2), DType::F32)?;
            trial.refused(stream.synchronize(), "slot of a recurrent state");
        }
        Ok(())
    }

    /// On the CPU, a sequence has the same bits alone and in pieces as whole and in a batch, with any number of threads.
    pub fn pieces(&self, trial: &mut Trial) -> Result<()> {
        let batch = Sequences::of(&[5, 70]);
        let inputs = self.inputs(trial, &batch);
        let ([whole, after], fault) = self.results(trial, &batch, &inputs)?;
        fault?;
        let stream = &trial.with_threads(3)?;
        let x = Tensor::from_f32(stream, DType::Bf16, &inputs[0], [batch.tokens, self.width])?;
        let mut state = Tensor::from_slice(stream, &inputs[1], [batch.capacity, self.state_len])?;
        let mut out = Tensor::zeros(stream, DType::Bf16, [batch.tokens, self.width])?;
        for (slot, piece) in [(1u32, 5..6), (1, 6..8), (2, 0..5), (1, 8..8), (1, 8..74), (1, 74..75)] {
            let slot = Tensor::from_slice(stream, &[slot], [1])?;
            let (x, out) = (x.view().narrow(0, piece.clone())?, out.view_mut().narrow(0, piece)?);
            (self.run)(stream, Slots::new(&slot), [x, weights(stream)?.view()], state.view_mut(), out)?;
        }
        trial.identical(&out.view().to_f32_vec(stream)?, &whole);
        trial.identical(&state.view().to_f32_vec(stream)?, &after);
        Ok(())
    }
}
