//! Any call of attention: its random inputs, and its reference.

use rayon::prelude::*;

use crate::testing::{Fenced, Placement, Trial, bound};
use crate::{Attention, DType, Result, Tensor};

/// One call, but for its key lengths.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Call {
    pub batch: usize,
    pub heads: usize,
    pub kv_heads: usize,
    /// In a ragged batch, of all sequences together.
    pub queries: usize,
    pub capacity: usize,
    pub d: usize,
    pub causal: bool,
    pub window: Option<usize>,
    pub scale: Option<f32>,
    pub soft_cap: Option<f32>,
    pub sinks: bool,
    /// With whether it varies along each of its dimensions.
    pub mask: Option<(DType, Placement, [bool; 4])>,
    pub starts: Option<&'static [u32]>,
    pub page_len: Option<usize>,
    /// Whether the entries that need not be read name a page of NaN, rather than one that is out of range.
    pub has_junk_page: bool,
    /// Of q, k, v and the output.
    pub operands: [(DType, Placement); 4],
}

/// A call's inputs on the host, with no pages.
#[derive(Default)]
pub(crate) struct Values {
    pub qkv: [Vec<f32>; 3],
    /// What the mask adds.
    pub biases: Vec<f32>,
    pub sinks: Vec<f32>,
}

pub(super) struct Inputs {
    pub values: Values,
    pub qkv: [Fenced; 3],
    mask: Option<Fenced>,
    sinks: Option<Fenced>,
    pub starts: Option<Tensor>,
    /// `[entries, batch]`.
    pub table: Option<Tensor>,
}

/// A mask that varies along the keys hides these from every query.
fn always_masked(key: usize) -> bool {
    key % 7 == 3
}

impl Call {
    pub fn new(dtype: DType, [heads, kv_heads]: [usize; 2], [queries, capacity]: [usize; 2], d: usize) -> Self {
        Self {
            batch: 1,
            heads,
            kv_heads,
            queries,
            capacity,
            d,
            causal: true,
            window: None,
            scale: None,
            soft_cap: None,
            sinks: false,
            mask: None,
            starts: None,
            page_len: None,
            has_junk_page: false,
            operands: [(dtype, Placement::Plain); 4],
        }
    }

    pub fn shapes(&self) -> [[usize; 4]; 3] {
        let cache = [self.batch, self.kv_heads, self.capacity, self.d];
        [[if self.starts.is_some() { 1 } else { self.batch }, self.heads, self.queries, self.d], cache, cache]
    }

    fn mask_shape(&self, varies: [bool; 4]) -> [usize; 4] {
        let whole = [self.shapes()[0][0], self.heads, self.queries, self.capacity];
        std::array::from_fn(|dim| if varies[dim] { whole[dim] } else { 1 })
    }

    /// The range of a sequence's queries.
    fn queries_of(&self, sequence: usize) -> [usize; 2] {
        self.starts.map_or([0, self.queries], |starts| [starts[sequence] as usize, starts[sequence + 1] as usize])
    }

    /// The output's row with this number, and its log-sum-exp.
    pub fn reference_row(&self, values: &Values, lens: &[u32], row: usize) -> (Vec<f64>, f64) {
        let &Self { heads, kv_heads, queries, capacity, d, .. } = self;
        let [q, k, v] = &values.qkv;
        let outer = row / queries / heads;
        let head = row / queries % heads;
        let query = row % queries;
        let sequence = self.starts.map_or(outer, |starts| starts.partition_point(|&start| start as usize <= query) - 1);
        let first = (sequence * kv_heads + head * kv_heads / heads) * capacity;
        let len = lens[sequence] as usize;
        let own = (len + query) as i64 - self.queries_of(sequence)[1] as i64;

        let bias = |key: usize| {
            let Some((.., varies)) = self.mask else { return 0.0 };
            let indices = [outer, head, query, key].into_iter().zip(self.mask_shape(varies));
            f64::from(values.biases[indices.fold(0, |at, (index, size)| at * size + index % size)])
        };
        let near = |key: usize| self.window.is_none_or(|window| own.abs_diff(key as i64) < window as u64);
        let visible = (0..len).filter(|&key| (!self.causal || key as i64 <= own) && near(key) && bias(key) > -1e38);
        let score = |key| {
            let dot = (0..d).map(|i| f64::from(q[row * d + i]) * f64::from(k[(first + key) * d + i])).sum::<f64>();
            let score = dot * self.scale.map_or((d as f64).powf(-0.5), f64::from);
            self.soft_cap.map_or(score, |cap| f64::from(cap) * (score / f64::from(cap)).tanh()) + bias(key)
        };
        let sink = values.sinks.get(head).map(|&sink| (f64::from(sink), &[][..]));
        let terms = Vec::from_iter(visible.map(|key| (score(key), &v[(first + key) * d..][..d])).chain(sink));

        let peak = terms.iter().map(|term| term.0).fold(f64::MIN, f64::max);
        let total = terms.iter().map(|term| (term.0 - peak).exp()).sum::<f64>();
        let mut out = vec![0.0; d];
        for (score, value) in terms {
            let weight = (score - peak).exp() / total;
            out.iter_mut().zip(value).for_each(|(out, &value)| *out += weight * f64::from(value));
        }
        (out, peak + total.ln())
    }

    /// The output, and the log-sum-exps.
    pub(super) fn reference(&self, values: &Values, lens: &[u32]) -> (Vec<f64>, Vec<f64>) {
        let rows = (0..self.shapes()[0][..3].iter().product::<usize>()).into_par_iter();
        let (rows, sums): (Vec<_>, _) = rows.map(|row| self.reference_row(values, lens, row)).unzip();
        (rows.concat(), sums)
    }

    /// Matrix cores round the queries and the weights to the type of the keys and values.
    pub(super) fn bound(&self) -> f64 {
        let [q, k, v, out] = self.operands.map(|operand| operand.0);
        let rounded = match (k.is_float(), v.is_float()) {
            (true, true) if k != v => out,
            (true, _) => k,
            (false, true) => v,
            (false, false) => q,
        };
        bound(&[rounded, out])
    }

    pub(super) fn op<'a>(&self, inputs: &'a Inputs) -> Attention<'a> {
        let op = if self.causal { Attention::new().causal() } else { Attention::new() };
        let op = self.scale.into_iter().fold(op, Attention::scale);
        let op = self.window.into_iter().fold(op, Attention::window);
        let op = self.soft_cap.into_iter().fold(op, Attention::soft_cap);
        let op = inputs.mask.iter().map(Fenced::view).fold(op, Attention::mask);
        let op = inputs.sinks.iter().map(Fenced::view).fold(op, Attention::sinks);
        let op = inputs.table.iter().flat_map(|table| table.view().transpose(0, 1)).fold(op, Attention::pages);
        let longest =
            || (0..self.batch).map(|i| self.queries_of(i)).map(|[start, end]| end - start).fold(1, usize::max);
        inputs.starts.iter().fold(op, |op, starts| op.query_starts(starts, longest()))
    }

    /// Whether a key is inside its sequence, and inside the window of some query.
    fn reaches(&self, lens: &[u32], sequence: usize, key: usize) -> bool {
        let [start, end] = self.queries_of(sequence);
        let len = lens[sequence] as usize;
        key < len && self.window.is_none_or(|window| key + window + (end - start) > len)
    }

    /// Gaussian inputs as `change` leaves them, with NaN in the keys and values that no query sees.
    pub(super) fn inputs(
        &self,
        trial: &mut Trial,
        lens: &[u32],
        change: &dyn Fn(&mut [Vec<f32>; 3]),
    ) -> Result<Inputs> {
        trial.context(format!("{self:?}, lengths {:?}", &lens[..lens.len().min(4)]));
        let stream = trial.stream;
        let shapes = self.shapes();
        let mut qkv = [0, 1, 2].map(|i| trial.random.gaussian(shapes[i].iter().product(), DType::F32));
        let masks_keys = self.mask.is_some_and(|(.., varies)| varies[3]);
        for (line, row) in qkv[1..].iter_mut().flat_map(|cache| cache.chunks_mut(self.d).enumerate()) {
            let sequence = line / self.capacity / self.kv_heads;
            let key = line % self.capacity;
            if !self.reaches(lens, sequence, key) || masks_keys && always_masked(key) {
                row.fill(f32::NAN);
            }
        }
        change(&mut qkv);

        let mut order = Vec::from_iter(0..self.page_len.map_or(0, |len| self.batch * self.capacity / len));
        trial.random.shuffle(&mut order);
        if self.has_junk_page {
            // Page 0 becomes the first sequence's first, which the caller keeps behind its window.
            assert!((0..self.page_len.unwrap_or(1)).all(|key| !self.reaches(lens, 0, key)));
            let zero = order.iter().position(|&page| page == 0).expect("the call is paged");
            order.swap(0, zero);
        }
        let operand = |i: usize| match self.page_len.filter(|_| i > 0) {
            None => trial.input(self.operands[i].0, &shapes[i], self.operands[i].1, &qkv[i]),
            Some(len) => {
                let shape = [order.len(), self.kv_heads, len, self.d];
                let values = self.paged(&qkv[i], len, &order);
                trial.input(self.operands[i].0, &shape, self.operands[i].1, &values)
            }
        };
        let tensors = [operand(0)?, operand(1)?, operand(2)?];
        for (values, (dtype, _)) in qkv.iter_mut().zip(self.operands) {
            *values = crate::testing::round_all(dtype, values);
        }

        let sinks =
            self.sinks.then(|| trial.gaussian(self.operands[0].0, &[self.heads], Placement::Odd)).transpose()?;
        let (sink_values, sinks) = sinks.unzip();
        let (biases, mask) = self.random_mask(trial)?.unzip();
        Ok(Inputs {
            values: Values { qkv, biases: biases.unwrap_or_default(), sinks: sink_values.unwrap_or_default() },
            qkv: tensors,
            mask,
            sinks,
            starts: self.starts.map(|starts| Tensor::from_slice(stream, starts, [starts.len()])).transpose()?,
            table: self.page_len.map(|len| self.table(trial, lens, len, &order)).transpose()?,
        })
    }

    /// A cache cut into pages of `len`, of which the i-th goes to `order[i]`.
    fn paged(&self, cache: &[f32], len: usize, order: &[usize]) -> Vec<f32> {
        let mut pages = cache.to_vec();
        let entries = self.capacity / len;
        let size = len * self.d;
        for (index, piece) in cache.chunks(size).enumerate() {
            let sequence = index / entries / self.kv_heads;
            let head = index / entries % self.kv_heads;
            let page = order[sequence * entries + index % entries];
            pages[(page * self.kv_heads + head) * size..][..size].copy_from_slice(piece);
        }
        pages
    }

    fn table(&self, trial: &Trial, lens: &[u32], len: usize, order: &[usize]) -> Result<Tensor> {
        let entries = self.capacity / len;
        let unread = if self.has_junk_page { 0 } else { u32::MAX };
        let table = (0..order.len()).map(|at| (at % self.batch, at / self.batch)).map(|(sequence, entry)| {
            let needed = (entry * len..(entry + 1) * len).any(|key| self.reaches(lens, sequence, key));
            if needed { order[sequence * entries + entry] as u32 } else { unread }
        });
        Tensor::from_slice(trial.stream, &Vec::from_iter(table), [entries, self.batch])
    }

    /// What a mask adds, and the mask. It hides about a third of the keys.
    fn random_mask(&self, trial: &mut Trial) -> Result<Option<(Vec<f32>, Fenced)>> {
        let Some((dtype, placement, varies)) = self.mask else { return Ok(None) };
        let shape = self.mask_shape(varies);
        let mut biases = trial.random.gaussian(shape.iter().product(), DType::Bf16);
        let lowest = if dtype == DType::F32 { f32::MIN } else { f32::NEG_INFINITY };
        for (at, bias) in biases.iter_mut().enumerate() {
            let hidden = *bias < -0.7 || always_masked(at % shape[3]);
            *bias = if hidden { lowest } else { *bias * f32::from(dtype != DType::U8) };
        }
        let bytes = Vec::from_iter(biases.iter().map(|&bias| if bias == 0.0 { 2.0 } else { 0.0 }));
        let mask = trial.input(dtype, &shape, placement, if dtype == DType::U8 { &bytes } else { &biases })?;
        Ok(Some((biases, mask)))
    }

    pub(super) fn run(&self, trial: &mut Trial, op: Attention, inputs: &Inputs) -> Result<Vec<f32>> {
        let stream = trial.stream;
        let [q, k, v] = inputs.qkv.each_ref().map(Fenced::view);
        trial.twice((self.operands[3].0, &self.shapes()[0], self.operands[3].1), |mut out| {
            op.run(stream, q, k, v, &mut out)
        })
    }

    /// Holds the call against the reference, and each way to give the lengths against the others.
    pub(super) fn check(self, trial: &mut Trial, lens: &[u32]) -> Result<Vec<f32>> {
        let stream = trial.stream;
        let call = Self { batch: lens.len(), ..self };
        let inputs = call.inputs(trial, lens, &|_| ())?;
        let tensor = Tensor::from_slice(stream, lens, [lens.len()])?;
        let op = call.op(&inputs);
        let (want, want_sums) = call.reference(&inputs.values, lens);
        let shape = call.shapes()[0];
        let (dtype, placement) = call.operands[3];
        let mut out = trial.output(dtype, &shape, placement)?;
        let mut sums = trial.output(DType::F32, &shape[..3], placement)?;
        let [q, k, v] = inputs.qkv.each_ref().map(Fenced::view);
        op.key_len(&tensor).run_with_log_sum_exp(stream, q, k, v, (out.view_mut(), sums.view_mut()))?;
        let (got, sums) = (trial.read(&out)?, trial.read(&sums)?);
        trial.close(&got, &want, call.bound());
        // A row with no keys has −∞, which has no distance from itself.
        let some = |&(got, want): &(f32, f64)| got != f32::NEG_INFINITY || want != f64::NEG_INFINITY;
        let (sums, want_sums): (Vec<_>, Vec<_>) = sums.into_iter().zip(want_sums).filter(some).unzip();
        trial.close(&sums, &want_sums, call.bound());

        let counts = (0..call.batch).map(|i| call.queries_of(i)).map(|[start, end]| (end - start) as u32);
        let positions = lens.iter().zip(counts).map(|(len, count)| len.checked_sub(count)).collect::<Option<Vec<_>>>();
        let positions = positions.map(|positions| Tensor::from_slice(stream, &positions, [call.batch])).transpose()?;
        let other = match (lens, &positions) {
            (&[len], _) if len as usize == call.capacity => op,
            (&[len], _) => op.key_len(len as usize),
            (_, Some(positions)) => op.position(positions),
            (_, None) => op.key_len(&tensor),
        };
        let again = call.run(trial, other, &inputs)?;
        trial.identical(&again, &got);
        Ok(got)
    }
}
