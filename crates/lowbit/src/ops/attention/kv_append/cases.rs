use crate::ops::norm::cases::reference as norm;
use crate::testing::{Case, Far, Fenced, Needs, Placement, Trial, bound, far, round_to};
use crate::{CacheWrite, DType, Pairing, Position, Result, RmsNorm, Rope, Stream, Tensor};

const BASE: f32 = 10_000.0;
const EPSILON: f32 = 1e-2;
/// What a cache holds before a write.
const OLD: f32 = 7.0;

pub(crate) fn cases() -> Vec<Case> {
    let mut cases = vec![
        Case::new("rope/refusals", rope_refusals),
        Case::new("rope/magnitude", magnitude),
        Case::new("rope/table", table),
        Case::new("rope/edge/past-the-table", past_the_table),
        Case::new("rope/edge/still-pairs", still_pairs),
        Case::new("rope/edge/far-positions", far_positions),
        Case::new("rope/edge/many-tokens", many_tokens).needs(Needs::Hardware),
        Case::new("cache-write/value-norm", value_norm),
        Case::new("cache-write/only-queries", only_queries),
        Case::new("cache-write/slots", slots),
        Case::new("cache-write/negative-slots", negative_slots),
        Case::new("cache-write/refusals", write_refusals),
        Case::new("cache-write/edge/bad-position", bad_position),
        Case::new("cache-write/edge/nan-stays-in-its-head", nan_stays_in_its_head),
        Case::new("cache-write/edge/position-under-a-graph", position_under_a_graph).needs(Needs::Gpu),
        far("cache-write", far_offsets),
    ];
    for dtype in DType::FLOATS {
        cases.push(Case::new(format!("rope/{dtype}"), move |trial| rope(trial, dtype)));
        cases.push(Case::new(format!("cache-write/plain/{dtype}"), move |trial| plain(trial, dtype)));
        cases.push(Case::new(format!("cache-write/fused/{dtype}"), move |trial| fused(trial, dtype)));
    }
    cases.extend(super::encoded_cases::cases());
    cases
}

/// Rotates `[tokens, heads, d]`, with a factor for each pair that is rotated.
fn rotated(x: &[f64], d: usize, positions: &[u32], pairing: Pairing, factors: &[f32]) -> Vec<f64> {
    let mut y = x.to_vec();
    let pairs = factors.len();
    for (start, pair) in (0..x.len()).step_by(d.max(1)).flat_map(|start| (0..pairs).map(move |pair| (start, pair))) {
        let position = f64::from(positions[start / (x.len() / positions.len())]);
        let angle = position / f64::from(BASE).powf(pair as f64 / pairs as f64) / f64::from(factors[pair]);
        rotate_pair(&mut y[start..], pairing, [pair, pairs], [angle.cos(), angle.sin()]);
    }
    y
}

fn rotate_pair(head: &mut [f64], pairing: Pairing, [pair, pairs]: [usize; 2], [cos, sin]: [f64; 2]) {
    let [i, j] = match pairing {
        Pairing::HalfSplit => [pair, pairs + pair],
        Pairing::Interleaved => [2 * pair, 2 * pair + 1],
    };
    (head[i], head[j]) = (head[i] * cos - head[j] * sin, head[i] * sin + head[j] * cos);
}

fn widened(values: &[f32]) -> Vec<f64> {
    values.iter().map(|&value| value.into()).collect()
}

/// The three ways to give positions.
#[derive(Clone, Copy, Debug)]
enum Given {
    Host,
    First,
    Each,
}

struct Positions {
    values: Vec<u32>,
    /// They are its second column.
    tensor: Tensor,
    given: Given,
}

impl Positions {
    const WAYS: [Given; 3] = [Given::Host, Given::First, Given::Each];

    /// From `first` on. Where each is given, they run backwards.
    fn new(stream: &Stream, given: Given, first: u32, tokens: usize) -> Result<Self> {
        let mut values = Vec::from_iter((0..tokens.max(1) as u32).map(|token| first + token));
        if matches!(given, Given::Each) {
            values.reverse();
        }
        let pairs = Vec::from_iter(values.iter().flat_map(|&position| [u32::MAX, position]));
        Ok(Self { tensor: Tensor::from_slice(stream, &pairs, [values.len(), 2])?, values, given })
    }

    fn position(&self) -> Result<Position<'_>> {
        Ok(match self.given {
            Given::Host => (self.values[0] as usize).into(),
            Given::First => self.tensor.view().select(1, 1)?.narrow(0, 0..1)?.into(),
            Given::Each => self.tensor.view().select(1, 1)?.into(),
        })
    }
}

fn check_rope(
    trial: &mut Trial,
    (dtype, shape, placement): (DType, [usize; 3], Placement),
    (given, first): (Given, u32),
    pairing: Pairing,
    partial: Option<usize>,
) -> Result<()> {
    trial.context(format!("{dtype} {shape:?}, {placement:?}, {given:?} from {first}, {pairing:?} of {partial:?}"));
    let stream = trial.stream;
    let [tokens, heads, d] = shape;
    let values = trial.random.gaussian(tokens * heads * d, dtype);
    let positions = Positions::new(stream, given, first, tokens)?;
    // A partial rotation also has factors.
    let factors = Vec::from_iter((0..partial.unwrap_or(d) / 2).map(|i| partial.map_or(1.0, |_| 1.0 + i as f32 / 4.0)));
    let tensor = trial.input(dtype, &[factors.len()], placement, &factors)?;
    let rope = Rope::new(BASE).pairing(pairing);
    let rope = partial.map_or(rope, |channels| rope.rotary_dim(channels).factors(tensor.view()));
    let got = trial.twice((dtype, &shape, placement), |mut x| {
        crate::copy(stream, &Tensor::from_slice(stream, &values, shape)?, &mut x)?;
        rope.run_in_place(stream, positions.position()?, &mut x)
    })?;
    trial.close(&got, &rotated(&widened(&values), d, &positions.values, pairing, &factors), bound(&[dtype]));
    Ok(())
}

fn rope(trial: &mut Trial, dtype: DType) -> Result<()> {
    let whole = [[0, 2, 8], [2, 0, 8], [1, 1, 2], [1, 35, 64], [40, 3, 128], [3, 2, 1024]].map(|shape| (shape, None));
    let partial = [([5, 3, 80], 32), ([4, 2, 27], 10), ([2, 2, 8], 0), ([2, 9, 256], 64)]
        .map(|(shape, channels)| (shape, Some(channels)));
    for (shape, partial) in whole.into_iter().chain(partial) {
        for (round, placement) in Placement::ALL.into_iter().enumerate() {
            let given = trial.random.pick(&Positions::WAYS);
            let pairing = [Pairing::HalfSplit, Pairing::Interleaved];
            check_rope(trial, (dtype, shape, placement), (given, 1000), pairing[round % 2], partial)?;
        }
    }
    Ok(())
}

/// The channels that are not rotated keep their size.
fn magnitude(trial: &mut Trial) -> Result<()> {
    let shape @ [_, _, d] = [3, 2, 40];
    let (values, _) = trial.gaussian(DType::F32, &shape, Placement::Plain)?;
    let mut x = trial.in_place(DType::F32, &shape, Placement::Padded, &values)?;
    Rope::new(BASE).rotary_dim(24).magnitude(1.25).run_in_place(trial.stream, 70, x.view_mut())?;
    let mut want = rotated(&widened(&values), d, &[70, 71, 72], Pairing::HalfSplit, &[1.0; 12]);
    want.chunks_mut(d).flat_map(|head| &mut head[..24]).for_each(|value| *value *= 1.25);
    let got = trial.read(&x)?;
    trial.close(&got, &want, bound(&[DType::F32]));
    Ok(())
}

/// The table holds any numbers, so that no formula could stand in for it.
fn table(trial: &mut Trial) -> Result<()> {
    for (round, (d, pairs)) in [(512, 256), (27, 5), (64, 16), (8, 0)].into_iter().enumerate() {
        let placement = Placement::ALL[round];
        let pairing = [Pairing::HalfSplit, Pairing::Interleaved][round % 2];
        let given = Positions::WAYS[round % 3];
        trial.context(format!("{pairs} pairs of {d}, {placement:?}, {pairing:?}, {given:?}"));
        let shape @ [tokens, heads, _] = [4, 3, d];
        let (cos, cos_table) = trial.gaussian(DType::FLOATS[round % 3], &[9, pairs], placement)?;
        let (sin, sin_table) = trial.gaussian(DType::F32, &[9, pairs], Placement::Plain)?;
        let values = trial.random.gaussian(tokens * heads * d, DType::F32);
        let mut x = trial.in_place(DType::F32, &shape, placement, &values)?;
        let positions = Positions::new(trial.stream, given, 5, tokens)?;
        let rope = Rope::from_table(cos_table.view(), sin_table.view()).pairing(pairing).magnitude(0.5);
        rope.run_in_place(trial.stream, positions.position()?, x.view_mut())?;

        let mut want = widened(&values);
        for (index, head) in want.chunks_mut(d).enumerate() {
            let row = positions.values[index / heads] as usize * pairs;
            for pair in 0..pairs {
                let [cos, sin] = [&cos, &sin].map(|table| 0.5 * f64::from(table[row + pair]));
                rotate_pair(head, pairing, [pair, pairs], [cos, sin]);
            }
        }
        let got = trial.read(&x)?;
        trial.close(&got, &want, bound(&[DType::F32]));
    }
    Ok(())
}

/// The token that the table has is rotated, by half a turn, and the other is left alone.
fn past_the_table(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let cos = Tensor::from_slice(stream, &[-1f32; 3], [3, 1])?;
    let sin = Tensor::zeros(stream, DType::F32, [3, 1])?;
    let mut x = trial.in_place(DType::F32, &[2, 1, 2], Placement::Plain, &[1.0, 2.0, 3.0, 4.0])?;
    let rope = Rope::from_table(&cos, &sin);
    trial.refused(rope.run_in_place(stream, 2, x.view_mut()), "2 tokens from position 2 do not fit in 3");
    rope.run_in_place(stream, &Tensor::from_slice(stream, &[3u32, 2], [2])?, x.view_mut())?;
    trial.refused(stream.synchronize(), "position was out of range");
    let got = trial.read(&x)?;
    trial.identical(&got, &[1.0, 2.0, -3.0, -4.0]);
    Ok(())
}

/// A huge factor stops its pair, even at the last position.
fn still_pairs(trial: &mut Trial) -> Result<()> {
    let shape = [2, 2, 512];
    let values = trial.random.gaussian(shape.iter().product(), DType::F32);
    let factors = Tensor::from_slice(trial.stream, &[1e30, f32::INFINITY].repeat(128), [256])?;
    let mut x = trial.in_place(DType::F32, &shape, Placement::Plain, &values)?;
    Rope::new(BASE).factors(&factors).run_in_place(trial.stream, u32::MAX as usize - 1, x.view_mut())?;
    let got = trial.read(&x)?;
    trial.identical(&got, &values);
    Ok(())
}

/// An angle worked out in f32 would be far off.
fn far_positions(trial: &mut Trial) -> Result<()> {
    for (given, first) in Positions::WAYS.into_iter().zip([131_072, u32::MAX - 3, 1 << 24]) {
        check_rope(trial, (DType::F32, [4, 2, 128], Placement::Plain), (given, first), Pairing::HalfSplit, None)?;
    }
    Ok(())
}

fn many_tokens(trial: &mut Trial) -> Result<()> {
    let x = (DType::Bf16, [65_536 + 17, 2, 16], Placement::Plain);
    check_rope(trial, x, (Given::Host, 0), Pairing::HalfSplit, None)
}

fn rope_refusals(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let rope = Rope::new(BASE);
    let zeros = |dtype, shape: &[usize]| Tensor::zeros(stream, dtype, shape);
    let (mut x, three) = (zeros(DType::F32, &[2, 1, 8])?, zeros(DType::F32, &[3])?);
    trial.refused(rope.run_in_place(stream, 0, &mut zeros(DType::F32, &[2, 8])?), "not [tokens, heads, d]");
    trial.refused(rope.run_in_place(stream, 0, &mut zeros(DType::U32, &[2, 1, 8])?), "x is u32");
    trial.refused(rope.run_in_place(stream, usize::MAX, &mut x), "do not fit");
    trial.refused(rope.run_in_place(stream, &three, &mut x), "the position is f32");
    trial.refused(rope.run_in_place(stream, &zeros(DType::U32, &[3])?, &mut x), "not one value or [2]");
    trial.refused(rope.rotary_dim(10).run_in_place(stream, 0, &mut x), "rotary dimension is 10");
    trial.refused(rope.rotary_dim(3).run_in_place(stream, 0, &mut x), "rotary dimension is 3");
    trial.refused(rope.factors(&three).run_in_place(stream, 0, &mut x), "there are 4 pairs");
    trial.refused(rope.magnitude(f32::INFINITY).run_in_place(stream, 0, &mut x), "the magnitude is inf");
    let (narrow, wide) = (zeros(DType::F32, &[2, 3])?, zeros(DType::F32, &[2, 5])?);
    let table = Rope::from_table(&narrow, &narrow);
    trial.refused(Rope::from_table(&three, &three).run_in_place(stream, 0, &mut x), "not [positions, pairs]");
    trial.refused(Rope::from_table(&narrow, &wide).run_in_place(stream, 0, &mut x), "sin is [2, 5]");
    trial.refused(Rope::from_table(&wide, &wide).run_in_place(stream, 0, &mut x), "rotary dimension is 10");
    trial.refused(table.rotary_dim(8).run_in_place(stream, 0, &mut x), "cos is [2, 3], but the rotary dimension is 8");
    trial.refused(table.factors(&three).run_in_place(stream, 0, &mut x), "a table has no frequencies");
    trial.refused(Rope::new(f32::NAN).run_in_place(stream, 0, &mut x), "the base is NaN");
    trial.refuses_the_host(&[1], |position| rope.run_in_place(stream, position, &mut x))
}

/// Two caches of `[capacity, heads, d]`, and what they should hold.
struct Caches {
    tensors: [Fenced; 2],
    want: [Vec<f64>; 2],
    row: usize,
}

impl Caches {
    fn new(trial: &Trial, dtype: DType, shape: [usize; 3], placement: Placement) -> Result<Self> {
        let old = vec![OLD; shape.iter().product()];
        let tensors =
            [trial.in_place(dtype, &shape, placement, &old)?, trial.in_place(dtype, &shape, placement, &old)?];
        Ok(Self { tensors, want: [widened(&old), widened(&old)], row: shape[1] * shape[2] })
    }

    fn write(&mut self, stream: &Stream, write: CacheWrite, [k, v]: [&Fenced; 2]) -> Result<()> {
        let [keys, values] = &mut self.tensors;
        write.run(stream, (k.view(), v.view()), (keys.view_mut(), values.view_mut()))
    }

    /// Notes new keys and values. Positions past the end have no effect.
    fn expect(&mut self, positions: &[u32], new: [Vec<f64>; 2]) {
        for (want, new) in self.want.iter_mut().zip(new) {
            for (new, &position) in new.chunks(self.row.max(1)).zip(positions) {
                want.chunks_mut(self.row).nth(position as usize).into_iter().for_each(|row| row.copy_from_slice(new));
            }
        }
    }

    /// Each row counts alone, so that those that were not written cannot hide an error.
    fn check(&self, trial: &mut Trial, bound: f64) -> Result<()> {
        for (tensor, want) in self.tensors.iter().zip(&self.want) {
            let got = trial.read(tensor)?;
            got.chunks(self.row).zip(want.chunks(self.row)).for_each(|(got, want)| trial.close(got, want, bound));
        }
        Ok(())
    }
}

fn plain(trial: &mut Trial, dtype: DType) -> Result<()> {
    for shape @ [tokens, heads, d] in [[0, 2, 8], [1, 3, 64], [9, 2, 27], [36, 5, 40]] {
        for (given, placement) in Positions::WAYS.into_iter().cycle().zip(Placement::ALL) {
            let from = trial.random.pick(&DType::FLOATS);
            let source = trial.random.pick(&Placement::ALL);
            trial.context(format!("{from} {shape:?}, {source:?} to {placement:?}, {given:?}"));
            let k = trial.gaussian(from, &shape, source)?;
            let v = trial.gaussian(from, &shape, source)?;
            let positions = Positions::new(trial.stream, given, 4, tokens)?;
            let mut caches = Caches::new(trial, dtype, [40, heads, d], placement)?;
            caches.write(trial.stream, CacheWrite::new(positions.position()?), [&k.1, &v.1])?;
            let rounded = |new: Vec<f32>| new.into_iter().map(|value| round_to(dtype, value).into()).collect();
            caches.expect(&positions.values, [k.0, v.0].map(rounded));
            caches.check(trial, 0.0)?;
        }
    }
    Ok(())
}

/// As a model calls it: the three inputs are parts of one tensor.
fn fused(trial: &mut Trial, dtype: DType) -> Result<()> {
    let shapes = [[1, 9, 3, 64], [3, 2, 1, 22], [35, 4, 2, 128], [2, 2, 2, 600], [2, 19, 1, 96], [2, 3, 2, 512]];
    for (round, [tokens, heads, kv_heads, d]) in shapes.into_iter().cycle().take(24).enumerate() {
        let given = Positions::WAYS[round % 3];
        let placement = Placement::ALL[round / shapes.len()];
        let pairing = trial.random.pick(&[Pairing::HalfSplit, Pairing::Interleaved]);
        let all = heads + 2 * kv_heads;
        trial
            .context(format!("{tokens} tokens, {heads} over {kv_heads} of {d}, {given:?}, {placement:?}, {pairing:?}"));
        let stream = trial.stream;
        let (values, qkv) = trial.gaussian(dtype, &[tokens, all, d], placement)?;
        let first_type = if round % 4 == 1 { dtype } else { DType::F32 };
        let weights = [trial.gaussian(first_type, &[d], placement)?, trial.gaussian(DType::F32, &[d], placement)?];
        let positions = Positions::new(stream, given, 5, tokens)?;
        let mut caches = Caches::new(trial, dtype, [40, kv_heads, d], placement)?;

        let parts = [0..heads, heads..heads + kv_heads, heads + kv_heads..all];
        let [q, k, v] = parts.clone().map(|part| qkv.view().narrow(1, part));
        let [q_norm, k_norm] = weights.each_ref().map(|w| RmsNorm::new(EPSILON).weight(w.1.view()));
        let new = (q?, k?, v?);
        let write = CacheWrite::new(positions.position()?).rope(Rope::new(BASE).pairing(pairing));
        let write = write.query_norm(q_norm).key_norm(k_norm);
        let [keys, cached] = &mut caches.tensors;
        let got = trial.twice((dtype, &[tokens, heads, d], placement), |mut out| {
            write.run_with_queries(stream, new, (&mut out, keys.view_mut(), cached.view_mut()))
        })?;

        let [q, k, v] = parts.map(|part| {
            Vec::from_iter(values.chunks(all * d).flat_map(|token| &token[part.start * d..part.end * d]).copied())
        });
        let [q, k] = [(q, &weights[0].0), (k, &weights[1].0)].map(|(x, weight)| {
            rotated(&norm(&x, d, false, EPSILON, [weight, &[]]), d, &positions.values, pairing, &vec![1.0; d / 2])
        });
        trial.close(&got, &q, bound(&[dtype]));
        caches.expect(&positions.values, [k, widened(&v)]);
        caches.check(trial, bound(&[dtype]))?;
    }
    Ok(())
}

/// As in Gemma 4: one projection gives both the keys and the values, and only the keys' norm has a weight.
fn value_norm(trial: &mut Trial) -> Result<()> {
    let [tokens, heads, d] = [3, 2, 512];
    let (values, x) = trial.gaussian(DType::Bf16, &[tokens, heads, d], Placement::Padded)?;
    let (weight, tensor) = trial.gaussian(DType::F32, &[d], Placement::Plain)?;
    let mut caches = Caches::new(trial, DType::F32, [5, heads, d], Placement::Plain)?;
    let write = CacheWrite::new(1).rope(Rope::new(BASE)).key_norm(RmsNorm::new(EPSILON).weight(tensor.view()));
    caches.write(trial.stream, write.value_norm(RmsNorm::new(EPSILON)), [&x, &x])?;
    let keys = norm(&values, d, false, EPSILON, [&weight, &[]]);
    let keys = rotated(&keys, d, &[1, 2, 3], Pairing::HalfSplit, &[1.0; 256]);
    caches.expect(&[1, 2, 3], [keys, norm(&values, d, false, EPSILON, [&[]; 2])]);
    caches.check(trial, bound(&[DType::F32]))
}

/// The slots are those of another layer's cache, and mean nothing here.
fn only_queries(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let shape @ [tokens, _, d] = [3, 9, 512];
    for (given, placement) in Positions::WAYS.into_iter().zip(Placement::ALL) {
        trial.context(format!("{given:?}, {placement:?}"));
        let (values, q) = trial.gaussian(DType::F16, &shape, placement)?;
        let (weight, tensor) = trial.gaussian(DType::F32, &[d], Placement::Plain)?;
        let positions = Positions::new(stream, given, 900, tokens)?;
        let write = CacheWrite::new(positions.position()?).slots(usize::MAX).rope(Rope::new(BASE));
        let write = write.query_norm(RmsNorm::new(EPSILON).weight(tensor.view()));
        let got =
            trial.twice((DType::F32, &shape, placement), |mut out| write.run_queries(stream, q.view(), &mut out))?;
        let want = norm(&values, d, false, EPSILON, [&weight, &[]]);
        trial.close(&got, &rotated(&want, d, &positions.values, Pairing::HalfSplit, &[1.0; 256]), bound(&[DType::F32]));
    }
    Ok(())
}

/// The tokens that fit are written, and the others are reported.
fn bad_position(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let (values, x) = trial.gaussian(DType::F16, &[3, 2, 8], Placement::Plain)?;
    for (given, meant) in [(&[8][..], [8, 9, 10]), (&[u32::MAX], [u32::MAX; 3]), (&[10, 2, u32::MAX], [10, 2, 10])] {
        trial.context(format!("{given:?}"));
        let mut caches = Caches::new(trial, DType::F16, [10, 2, 8], Placement::Plain)?;
        caches.write(stream, CacheWrite::new(&Tensor::from_slice(stream, given, [given.len()])?), [&x, &x])?;
        trial.refused(stream.synchronize(), "position was out of range");
        caches.expect(&meant, [widened(&values), widened(&values)]);
        caches.check(trial, 0.0)?;
    }
    Ok(())
}

/// Tokens of several sequences go to pages. The last one's slot is out of range.
fn slots(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let [pages, heads, len, d] = [3, 2, 5, 16];
    let (positions, slots) = ([900, 901, 3, 3, 7], [4, 5, 14, 0, 15]);
    let (values, x) = trial.gaussian(DType::F32, &[5, heads, d], Placement::Plain)?;
    let old = vec![OLD; pages * heads * len * d];
    let [keys, cached] = [(); 2].map(|()| trial.in_place(DType::F32, &[pages, heads, len, d], Placement::Padded, &old));
    let mut keys = keys?;
    let mut cached = cached?;
    let given = Tensor::from_slice(stream, &[positions, slots].concat(), [2, 5])?;
    let write = CacheWrite::new(given.view().select(0, 0)?).slots(given.view().select(0, 1)?).rope(Rope::new(BASE));
    write.run(stream, (x.view(), x.view()), (keys.view_mut(), cached.view_mut()))?;
    trial.refused(stream.synchronize(), "slot in a cache was out of range");

    let new_keys = rotated(&widened(&values), d, &positions, Pairing::HalfSplit, &[1.0; 8]);
    for (cache, new) in [(keys, new_keys), (cached, widened(&values))] {
        let got = trial.read(&cache)?;
        let mut want = widened(&old);
        for (index, new) in new.chunks(d).take(4 * heads).enumerate() {
            let slot = slots[index / heads] as usize;
            let head = index % heads;
            want[((slot / len * heads + head) * len + slot % len) * d..][..d].copy_from_slice(new);
        }
        trial.close(&got, &want, bound(&[DType::F32]));
    }
    Ok(())
}

/// Padding leaves the caches alone and is no fault, but still gets its queries.
fn negative_slots(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let shape @ [_, heads, d] = [3, 2, 16];
    let (values, x) = trial.gaussian(DType::F32, &shape, Placement::Plain)?;
    let old = vec![OLD; values.len()];
    let mut keys = trial.in_place(DType::F32, &shape, Placement::Padded, &old)?;
    let mut cached = trial.in_place(DType::F32, &shape, Placement::Padded, &old)?;
    let mut queries = trial.output(DType::F32, &shape, Placement::Plain)?;
    let slots = Tensor::from_slice(stream, &[-1, 2, i32::MIN].map(i32::cast_unsigned), [3])?;
    let outputs = (queries.view_mut(), keys.view_mut(), cached.view_mut());
    CacheWrite::new(0).slots(&slots).run_with_queries(stream, (x.view(), x.view(), x.view()), outputs)?;
    stream.synchronize()?;

    let token = heads * d;
    let want = [&old[..2 * token], &values[token..2 * token]].concat();
    for (result, want) in [(keys, &want), (cached, &want), (queries, &values)] {
        let got = trial.read(&result)?;
        trial.identical(&got, want);
    }
    Ok(())
}

fn nan_stays_in_its_head(trial: &mut Trial) -> Result<()> {
    let shape = [2, 3, 16];
    let d = 16;
    let mut values = trial.random.gaussian(6 * d, DType::F32);
    (values[d], values[5 * d - 1]) = (f32::NAN, f32::INFINITY);
    let x = trial.input(DType::F32, &shape, Placement::Plain, &values)?;
    let mut caches = Caches::new(trial, DType::Bf16, shape, Placement::Plain)?;
    caches.write(trial.stream, CacheWrite::new(0).rope(Rope::new(BASE)).key_norm(RmsNorm::new(EPSILON)), [&x, &x])?;
    let keys = rotated(&norm(&values, d, false, EPSILON, [&[]; 2]), d, &[0, 1], Pairing::HalfSplit, &[1.0; 8]);
    for (cache, want) in caches.tensors.iter().zip([keys, widened(&values)]) {
        let got = trial.read(cache)?;
        trial.confined(&got, &want, d, |head| head % 3 == 1, bound(&[DType::Bf16]));
    }
    Ok(())
}

fn position_under_a_graph(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let (values, x) = trial.gaussian(DType::F32, &[1, 2, 16], Placement::Plain)?;
    let mut caches = Caches::new(trial, DType::F32, [6, 2, 16], Placement::Plain)?;
    let mut position = Tensor::zeros(stream, DType::U32, [1])?;
    let graph = stream.capture(|| caches.write(stream, CacheWrite::new(&position).rope(Rope::new(BASE)), [&x, &x]))?;
    for at in [1, 5, 3, 6] {
        position.view_mut().copy_from_slice(stream, &[at])?;
        stream.replay(&graph)?;
        caches.expect(&[at], [rotated(&widened(&values), 16, &[at], Pairing::HalfSplit, &[1.0; 8]), widened(&values)]);
    }
    trial.refused(stream.synchronize(), "position was out of range");
    caches.check(trial, bound(&[DType::F32]))
}

fn write_refusals(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let zeros = |shape: &[usize]| Tensor::zeros(stream, DType::F32, shape);
    let x = zeros(&[2, 1, 8])?;
    let other = zeros(&[2, 3, 8])?;
    let write = CacheWrite::new(0);
    let mut keys = zeros(&[4, 1, 8])?;
    let mut values = zeros(&[4, 1, 8])?;
    let mut q_out = zeros(&[2, 1, 8])?;
    let mut run = |write: CacheWrite, k: &Tensor, v: &Tensor| write.run(stream, (k, v), (&mut keys, &mut values));
    trial.refused(run(CacheWrite::new(3), &x, &x), "2 tokens from position 3 do not fit in 4");
    trial.refused(run(write.slots(3), &x, &x), "2 tokens from slot 3 do not fit in 4");
    trial.refused(run(write, &other, &other), "k_cache is [4, 1, 8], but k is [2, 3, 8]");
    trial.refused(run(write, &x, &other), "v is [2, 3, 8]");
    trial.refused(run(write, &x, &Tensor::zeros(stream, DType::U32, [2, 1, 8])?), "v is u32");
    trial.refused(run(write.query_norm(RmsNorm::new(EPSILON)), &x, &x), "needs run_with_queries");
    trial.refused(run(write.key_norm(RmsNorm::new(EPSILON).weight(&zeros(&[7])?)), &x, &x), "weight is [7]");
    trial.refuses_the_host(&[2, 1, 8], |k| run(write, k, &x))?;
    trial.refused(write.run_with_queries(stream, (&other, &x, &x), (&mut q_out, &mut keys, &mut values)), "q_out is");
    trial.refused(write.run_queries(stream, &other, &mut q_out), "q_out is");
    Ok(())
}

fn far_offsets(trial: &mut Trial) -> Result<()> {
    let stream = trial.stream;
    let last = trial.random.gaussian(32, DType::Bf16);
    let shape = [Far::ROWS, 2, 16];
    let (x, mut keys) = (Far::new(stream, &last)?, Far::new(stream, &[f32::NAN; 32])?);
    let new = x.view()?.reshape(shape)?;
    let mut values = Tensor::zeros(stream, DType::Bf16, shape)?;
    CacheWrite::new(0).run(stream, (new, new), (keys.view_mut()?.reshape(shape)?, &mut values))?;
    trial.identical(&keys.last(stream)?, &last);
    Ok(())
}
