//! `Attention::run_after`, against the two calls that it stands for.

use crate::testing::{Case, Fenced, Needs, Placement, Trial};
use crate::{Attention, CacheWrite, DType, Pairing, Result, RmsNorm, Rope, Tensor};

pub(super) fn cases() -> Vec<Case> {
    vec![
        Case::new("attention/after-a-write", small),
        Case::new("attention/large/after-a-write", large).needs(Needs::Hardware).needs(Needs::Gpu),
        Case::new("attention/after-a-write/batch", batch).needs(Needs::Wgmma),
        Case::new("attention/refusals/after-a-write", refusals),
    ]
}

/// A decode step.
#[derive(Clone, Copy, Debug)]
struct Step {
    dtype: DType,
    cache: DType,
    heads: [usize; 2],
    d: usize,
    /// With how many channels it rotates.
    rope: Option<(Pairing, usize)>,
    has_norms: bool,
    window: Option<usize>,
    capacity: usize,
    page_len: Option<usize>,
}

const STEP: Step = Step {
    dtype: DType::Bf16,
    cache: DType::Bf16,
    heads: [4, 2],
    d: 64,
    rope: Some((Pairing::HalfSplit, 64)),
    has_norms: true,
    window: None,
    capacity: 128,
    page_len: Some(16),
};

/// A sequence's length with its new token, of which 0 marks padding, and whether that token's slot is out of range.
type Sequence = (usize, bool);

fn small(trial: &mut Trial) -> Result<()> {
    STEP.check(trial, &[(97, false), (0, false), (1, false)])?;
    Step { page_len: None, capacity: 100, window: Some(20), ..STEP }.check(trial, &[(100, false), (33, false)])?;
    Step { cache: DType::Fp8, ..STEP }.check(trial, &[(40, false)])?;
    STEP.check(trial, &[(16, false), (50, true)])
}

/// Heads of several sizes, and in the end more query heads than the fused kernel has threads for.
fn large(trial: &mut Trial) -> Result<()> {
    let step = Step { heads: [16, 2], d: 128, capacity: 4352, page_len: Some(128), ..STEP };
    let f16 = Step { dtype: DType::F16, cache: DType::F16, has_norms: false, ..step };
    let steps = [
        Step { rope: Some((Pairing::HalfSplit, 128)), ..step },
        Step { heads: [16, 1], rope: Some((Pairing::Interleaved, 32)), window: Some(300), ..f16 },
        Step { heads: [3, 1], d: 96, rope: None, ..step },
        Step { heads: [8, 2], d: 256, capacity: 512, ..step },
        Step { heads: [6, 1], d: 256, capacity: 512, ..step },
    ];
    for step in steps {
        for len in [step.capacity, step.capacity - 255, 7] {
            step.check(trial, &[(len, false)])?;
        }
    }
    Ok(())
}

/// Small clusters, and none.
fn batch(trial: &mut Trial) -> Result<()> {
    for sequences in [20, 60] {
        let lens = Vec::from_iter((0..sequences).map(|sequence| (sequence * 37 % 129, false)));
        Step { heads: [8, 4], d: 128, ..STEP }.check(trial, &lens)?;
    }
    Ok(())
}

impl Step {
    fn check(self, trial: &mut Trial, sequences: &[Sequence]) -> Result<()> {
        trial.context(format!("{self:?}, {:?}", &sequences[..sequences.len().min(4)]));
        let Self { dtype, heads: [heads, kv_heads], d, capacity, .. } = self;
        let (stream, batch) = (trial.stream, sequences.len());
        let page_len = self.page_len.unwrap_or(capacity);
        let entries = capacity / page_len;
        let mut pages = Vec::from_iter(0..(batch * entries) as u32);
        if self.page_len.is_some() {
            trial.random.shuffle(&mut pages);
        }
        let slots = sequences.iter().enumerate().map(|(sequence, &(len, is_bad))| match len.checked_sub(1) {
            None => u32::MAX,
            Some(_) if is_bad => (batch * capacity) as u32,
            Some(last) => pages[sequence * entries + last / page_len] * page_len as u32 + (last % page_len) as u32,
        });
        let slots = Tensor::from_slice(stream, &Vec::from_iter(slots), [batch])?;
        let lens = Vec::from_iter(sequences.iter().map(|&(len, _)| len as u32));
        let positions = Vec::from_iter(lens.iter().map(|len| len + 70_000));
        let [lens, positions] = [lens, positions].map(|values| Tensor::from_slice(stream, &values, [batch]));
        let (lens, positions, table) = (lens?, positions?, Tensor::from_slice(stream, &pages, [batch, entries])?);

        let (_, projected) = trial.gaussian(dtype, &[batch, heads + 2 * kv_heads, d], Placement::Plain)?;
        let part = |first, count| projected.view().narrow(1, first..first + count);
        let new = (part(0, heads)?, part(heads, kv_heads)?, part(heads + kv_heads, kv_heads)?);
        let (_, weights) = trial.gaussian(DType::F32, &[2, d], Placement::Plain)?;
        let mut write = CacheWrite::new(&positions).slots(&slots);
        if let Some((pairing, channels)) = self.rope {
            write = write.rope(Rope::new(1e4).pairing(pairing).rotary_dim(channels));
        }
        if self.has_norms {
            let norm = |row| weights.view().select(0, row).map(|weight| RmsNorm::new(1e-6).weight(weight));
            write = write.query_norm(norm(0)?).key_norm(norm(1)?).value_norm(RmsNorm::new(0.5));
        }
        let mut attention = Attention::new().causal().key_len(&lens);
        if let Some(size) = self.window {
            attention = attention.window(size);
        }
        if self.page_len.is_some() {
            attention = attention.pages(&table);
        }

        let cache_shape = [pages.len(), kv_heads, page_len, d];
        let old = [(); 2].map(|()| trial.random.gaussian(cache_shape.iter().product(), DType::Bf16));
        let is_refused = sequences.iter().any(|&(_, is_bad)| is_bad);
        let mut results = Vec::new();
        for is_one_call in [false, true] {
            let cache = |old: &[f32]| trial.in_place(self.cache, &cache_shape, Placement::Plain, old);
            let rows = || trial.in_place(dtype, &[batch, heads, d], Placement::Plain, &vec![0.0; batch * heads * d]);
            let mut outputs = [rows()?, cache(&old[0])?, cache(&old[1])?, rows()?];
            let [mut q, mut keys, mut values, out] = outputs.each_mut().map(Fenced::view_mut);
            if is_one_call {
                attention.run_after(stream, &write, new, (q, keys, values), out)?;
            } else {
                write.run_with_queries(stream, new, (&mut q, &mut keys, &mut values))?;
                let shape = [batch, heads, 1, d];
                attention.run(stream, q.view().reshape(shape)?, &keys, &values, out.reshape(shape)?)?;
            }
            if is_refused {
                trial.refused(stream.synchronize(), "out of range");
            }
            results.push(outputs.iter().map(|output| trial.read(output)).collect::<Result<Vec<_>>>()?);
        }
        results[1].iter().zip(&results[0]).for_each(|(got, want)| trial.identical(got, want));
        Ok(())
    }
}

/// What attention refuses is refused before anything is written.
fn refusals(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let new = Tensor::from_slice(stream, &[1f32; 16], [2, 1, 8])?;
    let starts = Tensor::zeros(stream, DType::U32, [3])?;
    let calls: [(_, &[usize], &[usize], _); 4] = [
        (Attention::new().window(0), &[2, 1, 4, 8], &[2, 1, 8], "a window of 0"),
        (Attention::new().query_starts(&starts, 1), &[2, 1, 4, 8], &[2, 1, 8], "one token for each sequence"),
        (Attention::new(), &[8, 1, 8], &[2, 1, 8], "both must be [batch, heads, len, d]"),
        (Attention::new(), &[2, 1, 4, 8], &[1, 2, 8], "out is [1, 2, 8]"),
    ];
    for (op, cache, out, cause) in calls {
        let zeros = |shape| Tensor::zeros(stream, DType::F32, shape);
        let (mut q, mut keys, mut values) = (zeros(new.shape())?, zeros(cache)?, zeros(cache)?);
        let outputs = (&mut q, &mut keys, &mut values);
        trial.refused(op.run_after(stream, &CacheWrite::new(0), (&new, &new, &new), outputs, &mut zeros(out)?), cause);
        trial.identical(&keys.view().to_vec(stream)?, &[0.0; 64]);
    }
    Ok(())
}
