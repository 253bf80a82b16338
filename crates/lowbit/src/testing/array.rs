//! Operands of any type of number, in random layouts, for the general tensor ops.

use super::Trial;
use crate::tensor::codec::{fp8_code, fp8_value};
use crate::{DType, DeviceKind, Result, Tensor, View, ViewMut, bf16, f16};

/// Around an array lie bytes of this value: a NaN in every float type.
const FENCE: u8 = 0xFF;
const GUARD: usize = 64;

pub(crate) const NUMBERS: [DType; 10] = {
    use DType::*;
    [F64, F32, F16, Bf16, Fp8, U8, U32, I16, I32, I64]
};
pub(crate) const REALS: [DType; 4] = [DType::F64, DType::F32, DType::F16, DType::Bf16];
pub(crate) const INTEGERS: [DType; 5] = [DType::U8, DType::U32, DType::I16, DType::I32, DType::I64];

/// How an array lies in memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Lie {
    /// Contiguous and aligned.
    Plain,
    /// With aligned rows and gaps between them.
    Padded,
    /// With its dimensions in any order, and any gaps and offset.
    Scattered,
}

impl Lie {
    pub const ALL: [Self; 3] = [Self::Plain, Self::Padded, Self::Scattered];
}

pub(crate) struct Array {
    /// What it was made with, as its type holds them, in row-major order.
    pub values: Vec<f64>,
    flat: Tensor,
    start: usize,
    shape: Vec<usize>,
    /// The sizes in memory, and then a step for the last of them.
    outer: Vec<usize>,
    order: Vec<usize>,
}

macro_rules! through {
    ($array:expr, $flat:expr) => {{
        let Array { start, shape, outer, order, .. } = $array;
        let whole = $flat.narrow(0, *start..*start + outer.iter().product::<usize>());
        let whole = whole.and_then(|view| view.reshape(&*outer)?.select(shape.len(), 0)?.permute(&*order));
        let cut = shape.iter().enumerate().fold(whole, |view, (dim, &size)| view?.narrow(dim, 0..size));
        cut.expect("the array is inside the tensor")
    }};
}

impl Array {
    pub fn view(&self) -> View<'_> {
        through!(self, self.flat.view())
    }

    pub fn view_mut(&mut self) -> ViewMut<'_> {
        through!(self, self.flat.view_mut())
    }

    /// The same memory, with the last dimension moved to second place: an image whose channels lie last.
    pub fn with_last_second(mut self) -> Self {
        let mut shape = self.shape.clone();
        shape[1..].rotate_right(1);
        let value = |mut index: Vec<usize>| {
            index[1..].rotate_left(1);
            self.at(&index)
        };
        self.values = indices(&shape).take(self.values.len()).map(value).collect();
        self.order[1..].rotate_right(1);
        Self { shape, ..self }
    }

    /// The value at a row-major index of the shape that this array broadcasts to.
    pub fn at(&self, index: &[usize]) -> f64 {
        let index = &index[index.len() - self.shape.len()..];
        self.values[index.iter().zip(&self.shape).fold(0, |flat, (i, size)| flat * size + i % size)]
    }
}

/// Every index of a shape, in row-major order.
pub(crate) fn indices(shape: &[usize]) -> impl Iterator<Item = Vec<usize>> {
    (0..shape.iter().product()).map(move |mut flat: usize| {
        let mut index = shape.to_vec();
        index.iter_mut().rev().for_each(|i| (*i, flat) = (flat % *i, flat / *i));
        index
    })
}

fn encode(dtype: DType, value: f64) -> [u8; 8] {
    u64::to_le_bytes(match dtype {
        DType::F64 => value.to_bits(),
        DType::F32 => (value as f32).to_bits().into(),
        DType::F16 => f16::from_f32(value as f32).to_bits().into(),
        DType::Bf16 => bf16::from_f32(value as f32).to_bits().into(),
        DType::Fp8 => fp8_code(value as f32).into(),
        _ => value as i64 as u64,
    })
}

fn decode(dtype: DType, bytes: &[u8]) -> f64 {
    let bits = bytes[..dtype.size()].iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte));
    match dtype {
        DType::F64 => f64::from_bits(bits),
        DType::F32 => f32::from_bits(bits as u32).into(),
        DType::F16 => f16::from_bits(bits as u16).into(),
        DType::Bf16 => bf16::from_bits(bits as u16).into(),
        DType::Fp8 => fp8_value(bits as u8).into(),
        DType::I16 => (bits as i16).into(),
        DType::I32 => (bits as i32).into(),
        _ => bits as i64 as f64,
    }
}

/// What an element of this type keeps of a value.
pub(crate) fn held(dtype: DType, value: f64) -> f64 {
    decode(dtype, &encode(dtype, value))
}

/// How far one of the general ops' results may be from the reference, relative to its magnitude.
pub(crate) fn tolerance(dtype: DType) -> f64 {
    match dtype {
        DType::F64 => 1e-12,
        DType::F32 => 2e-6,
        DType::F16 => 1e-3,
        DType::Bf16 => 8e-3,
        DType::Fp8 => 0.125,
        _ => 0.0,
    }
}

impl Trial<'_> {
    /// An array of these values.
    pub fn array(&mut self, dtype: DType, shape: &[usize], lie: Lie, values: &[f64]) -> Result<Array> {
        let rank = shape.len();
        let size = dtype.size();
        let scattered = lie == Lie::Scattered;
        let mut order = Vec::from_iter(0..rank);
        let mut outer = vec![1; rank + 1];
        (1..rank).filter(|_| scattered).for_each(|dim| order.swap(dim, self.random.below(dim + 1)));
        for (dim, &place) in order.iter().enumerate() {
            outer[place] = match lie {
                Lie::Padded if place + 1 == rank => shape[dim].next_multiple_of(16) + 16,
                Lie::Scattered => shape[dim] + self.random.below(2),
                _ => shape[dim],
            };
        }
        outer[rank] += usize::from(scattered && self.random.below(4) == 0);
        let start = GUARD + if scattered { self.random.below(4) } else { 0 };
        let len = start + outer.iter().product::<usize>() + GUARD;
        let flat = Tensor::zeros(self.stream, dtype, [len])?;
        let kept = values.iter().map(|&value| held(dtype, value));
        let mut array = Array { values: kept.collect(), flat, start, shape: shape.to_vec(), outer, order };
        let mut bytes = vec![FENCE; len * size];
        for (at, &value) in array.view().layout.runs().flatten().zip(values) {
            bytes[at * size..][..size].copy_from_slice(&encode(dtype, value)[..size]);
        }
        array.flat.view_mut().upload(self.stream, &bytes)?;
        Ok(array)
    }

    /// An array of Gaussian values of this deviation.
    pub fn noise(&mut self, dtype: DType, shape: &[usize], lie: Lie, deviation: f64) -> Result<Array> {
        let values = self.random.gaussian(shape.iter().product(), DType::F32);
        self.array(dtype, shape, lie, &Vec::from_iter(values.iter().map(|&value| f64::from(value) * deviation * 1.01)))
    }

    /// An array to be written, which until then is like its fence.
    pub fn blank(&mut self, dtype: DType, shape: &[usize], lie: Lie) -> Result<Array> {
        self.array(dtype, shape, lie, &[])
    }

    /// What an array holds now, once its fence has been checked.
    pub fn contents(&mut self, array: &Array) -> Result<Vec<f64>> {
        let dtype = array.flat.dtype();
        let mut bytes = array.flat.view().download::<u8>(self.stream)?;
        let values = Vec::from_iter(array.view().layout.runs().flatten().map(|at| {
            let element = &mut bytes[at * dtype.size()..][..dtype.size()];
            let value = decode(dtype, element);
            element.fill(FENCE);
            value
        }));
        self.ensure(bytes.iter().all(|&byte| byte == FENCE), || "something was written outside the output".into());
        Ok(values)
    }

    /// Each element is the wanted one as its type holds it.
    pub fn holds(&mut self, array: &Array, want: &[f64]) -> Result<()> {
        self.within(array, want, |_| 0.0)
    }

    /// Each element is within its type's tolerance of the wanted one, whose magnitude counts as at least `floor`.
    pub fn holds_nearly(&mut self, array: &Array, want: &[f64], floor: f64) -> Result<()> {
        self.within(array, want, |want| tolerance(array.flat.dtype()) * want.abs().max(floor))
    }

    /// Each element is a sum of so many products of Gaussians, taken in f32 or f64 and rounded once.
    pub fn holds_sums(&mut self, array: &Array, want: &[f64], terms: usize) -> Result<()> {
        let dtype = array.flat.dtype();
        let drift = 4.0 * (terms as f64 + 1.0).sqrt() * tolerance(dtype).min(tolerance(DType::F32));
        self.within(array, want, |want| tolerance(dtype) * want.abs() + drift)
    }

    fn within(&mut self, array: &Array, want: &[f64], allowed: impl Fn(f64) -> f64) -> Result<()> {
        let got = self.contents(array)?;
        let fits = |got: f64, want: f64| {
            got == want || got.is_nan() && want.is_nan() || want.is_finite() && (got - want).abs() <= allowed(want)
        };
        let pairs = got.iter().zip(want).map(|(&got, &want)| (got, held(array.flat.dtype(), want)));
        let wrong = pairs.enumerate().find(|&(_, (got, want))| !fits(got, want));
        self.ensure(wrong.is_none() && got.len() == want.len(), || {
            format!("of {} values for {}, (index, (got, wanted)) is {wrong:?}", got.len(), want.len())
        });
        Ok(())
    }

    /// A shape whose sizes are as likely in any octave, and often whole vectors. It has about `1 / cost` of the most
    /// elements, which are enough to fill the device.
    pub fn any_shape(&mut self, rank: usize, cost: usize) -> Vec<usize> {
        let is_slow = self.random.hollow || self.stream.device().kind() == DeviceKind::Simulator;
        let mut room = self.random.pick(&[1 << 12, 1 << 17, if is_slow { 1 << 17 } else { 1 << 21 }]) / cost;
        let mut shape = Vec::new();
        for left in (0..rank).rev() {
            let size = if left == 0 { room / 2 + self.random.below(room / 2 + 1) } else { self.random.size(room) };
            let whole = size - size % self.random.pick(&[1, 1, 8, 8, 256]);
            let size = if whole > 0 { whole } else { size.max(1) };
            room = (room / size).max(1);
            shape.insert(self.random.below(shape.len() + 1), size);
        }
        shape
    }

    /// A shape of up to five small dimensions, which is now and then empty.
    pub fn small_shape(&mut self) -> Vec<usize> {
        loop {
            let rank = self.random.below(6);
            let shape =
                Vec::from_iter((0..rank).map(|_| self.random.pick(&[0, 1, 1, 2, 2, 3, 3, 3, 4, 5, 5, 7, 9, 17])));
            if shape.iter().map(|size| size.max(&1)).product::<usize>() < 500 {
                return shape;
            }
        }
    }
}
