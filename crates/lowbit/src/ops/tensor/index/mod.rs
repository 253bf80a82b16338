//! Reading and writing at indices that a tensor holds.
//!
//! A scatter first sorts its indices. The first of the elements that go to one place then takes them all, in their own
//! order, so that no result depends on timing.

#[cfg(feature = "diagnostics")]
pub(crate) mod cases;
mod cpu;
mod gpu;
mod sorted;

use crate::error::require;
use crate::kernel::elements::compute_type;
use crate::kernel::elements::walk::{Walk, dims};
use crate::stream::Queue;
use crate::{DType, Result, Sort, Stream, View, ViewMut};

#[derive(Clone, Copy, PartialEq)]
enum Action {
    Gather,
    Scatter,
    Add,
}

/// A checked call, which has indices.
struct Call<'a> {
    action: Action,
    x: View<'a>,
    dim: usize,
    ids: View<'a>,
    out: ViewMut<'a>,
}

/// How a call goes through memory. The near operand has an element for each index, and the far one is indexed.
struct Route {
    /// Through the near operand, the indices, the far operand apart from `dim`, and a scatter's sorted order.
    walk: Walk<4>,
    /// The steps of the first three along `dim`.
    steps: [usize; 3],
    /// The indices along `dim`, and what they must be below.
    count: usize,
    bound: usize,
}

/// PyTorch's `gather`: with `dim` = 1, `out[i][j][k] = x[i][ids[i][j][k]][k]`.
///
/// `ids` are integers in the shape of `out`, whose other dimensions are no larger than those of `x`. `x` and `out` have
/// one type. An index that is negative or too large touches nothing, and the next synchronization reports it.
///
/// ```
/// # use lowbit::{DType, Device, Tensor, gather};
/// # let stream = Device::cpu().stream()?;
/// let (x, ids) = (Tensor::from_slice(&stream, &[5f32, 6.0, 7.0], [3])?, Tensor::from_slice(&stream, &[2i64, 0], [2])?);
/// let mut out = Tensor::zeros(&stream, DType::F32, [2])?;
/// gather(&stream, &x, 0, &ids, &mut out)?;
/// assert_eq!(out.view().to_vec::<f32>(&stream)?, [7.0, 5.0]);
/// # Ok::<(), lowbit::Error>(())
/// ```
pub fn gather<'a>(
    stream: &Stream,
    x: impl Into<View<'a>>,
    dim: usize,
    ids: impl Into<View<'a>>,
    out: impl Into<ViewMut<'a>>,
) -> Result<()> {
    Call { action: Action::Gather, x: x.into(), dim, ids: ids.into(), out: out.into() }.run(stream, "gather")
}

/// The converse of [`gather`]: `out[i][ids[i][j][k]][k] = x[i][j][k]`. Of elements for one place, the last wins.
pub fn scatter<'a>(
    stream: &Stream,
    x: impl Into<View<'a>>,
    dim: usize,
    ids: impl Into<View<'a>>,
    out: impl Into<ViewMut<'a>>,
) -> Result<()> {
    Call { action: Action::Scatter, x: x.into(), dim, ids: ids.into(), out: out.into() }.run(stream, "scatter")
}

/// Like [`scatter`], but adds to `out`, whose type may differ. A place's sum is taken in order and rounded once.
pub fn scatter_add<'a>(
    stream: &Stream,
    x: impl Into<View<'a>>,
    dim: usize,
    ids: impl Into<View<'a>>,
    out: impl Into<ViewMut<'a>>,
) -> Result<()> {
    Call { action: Action::Add, x: x.into(), dim, ids: ids.into(), out: out.into() }.run(stream, "scatter_add")
}

/// [`gather`] with one vector of indices for all: `out[i][j][k] = x[i][ids[j]][k]`. The other dimensions are equal.
pub fn index_select<'a>(
    stream: &Stream,
    x: impl Into<View<'a>>,
    dim: usize,
    ids: impl Into<View<'a>>,
    out: impl Into<ViewMut<'a>>,
) -> Result<()> {
    Call { action: Action::Gather, x: x.into(), dim, ids: ids.into(), out: out.into() }
        .run_slices(stream, "index_select")
}

/// [`scatter_add`] with one vector of indices for all: `out[i][ids[j]][k] += x[i][j][k]`.
pub fn index_add<'a>(
    stream: &Stream,
    x: impl Into<View<'a>>,
    dim: usize,
    ids: impl Into<View<'a>>,
    out: impl Into<ViewMut<'a>>,
) -> Result<()> {
    Call { action: Action::Add, x: x.into(), dim, ids: ids.into(), out: out.into() }.run_slices(stream, "index_add")
}

impl Call<'_> {
    fn near_and_far(&self) -> [View<'_>; 2] {
        if self.action == Action::Gather { [self.out.view(), self.x] } else { [self.x, self.out.view()] }
    }

    /// Refuses shapes of the near and far operands whose sizes, apart from `dim`, are not `related`.
    fn require_shapes(&self, op: &'static str, related: fn(&usize, &usize) -> bool) -> Result<()> {
        let [near, far] = self.near_and_far();
        let dim = self.dim;
        let (near, far) = (near.shape(), far.shape());
        require!(dim < near.len(), Shape, op, "the shape {near:?} has no dimension {dim}");
        let fits = near.len() == far.len() && (0..near.len()).all(|d| d == dim || related(&near[d], &far[d]));
        require!(fits, Shape, op, "out is {:?}, but x is {:?}", self.out.shape(), self.x.shape());
        Ok(())
    }

    fn run_slices(self, stream: &Stream, op: &'static str) -> Result<()> {
        self.require_shapes(op, usize::eq)?;
        let shape = self.near_and_far()[0].shape().to_vec();
        let len = shape[self.dim];
        require!(self.ids.shape() == [len], Shape, op, "ids is {:?}, not [{len}]", self.ids.shape());
        Self { ids: self.ids.along(self.dim, &shape)?, ..self }.run(stream, op)
    }

    fn run(mut self, stream: &Stream, op: &'static str) -> Result<()> {
        self.x.require_numbers(stream, op, "x")?;
        self.out.require_numbers(stream, op, "out")?;
        self.ids.require_integers(stream, op, "ids")?;
        self.require_shapes(op, usize::le)?;
        let near = self.near_and_far()[0];
        let shape = self.ids.shape();
        require!(near.shape() == shape, Shape, op, "ids is {shape:?}, not {:?}", near.shape());
        let sortable = self.action == Action::Gather || shape[self.dim] <= i32::MAX as usize;
        require!(sortable, Shape, op, "{} indices are over the limit of {}", shape[self.dim], i32::MAX);
        let from = self.x.dtype();
        let to = self.out.dtype();
        if self.action == Action::Add {
            require!(from.is_integer() || !to.is_integer(), DType, op, "out is {to}, but the result is a float");
        } else {
            require!(from == to, DType, op, "out is {to}, but x is {from}");
            (self.x, self.out) = (self.x.bits(op)?, self.out.bits(op)?);
        }
        match &stream.queue {
            _ if self.ids.layout.count() == 0 => Ok(()),
            Queue::Cpu(cpu) => cpu::run(cpu, self),
            Queue::Gpu(queue) => gpu::run(queue, self),
        }
    }

    fn compute_type(&self) -> DType {
        compute_type([self.x.dtype(), self.out.dtype()], self.out.dtype(), false)
    }

    /// `order` has the shape of [`distinct_rows`].
    fn route(&self, order: Option<View>) -> Result<Route> {
        let [near, far] = self.near_and_far();
        let dim = self.dim;
        let last = self.ids.shape().len() - 1;
        let order = order.map(|order| order.transpose(dim, last)?.broadcast(near.shape())).transpose()?;
        let strides =
            [near.strides(), self.ids.strides(), far.strides(), order.as_ref().unwrap_or(&self.ids).strides()];
        let all = dims(near.shape(), strides).enumerate();
        let walk =
            Walk::sorted(all.map(|(d, (size, [a, b, far, c]))| (size, [a, b, if d == dim { 0 } else { far }, c])));
        let steps = [0, 1, 2].map(|operand| strides[operand][dim]);
        Ok(Route { walk, steps, count: near.shape()[dim], bound: far.shape()[dim] })
    }
}

/// The indices with `dim` last, and without the rows that only repeat others.
fn distinct_rows(ids: View, dim: usize) -> Result<View> {
    let last = ids.shape().len() - 1;
    let ids = ids.transpose(dim, last)?;
    (0..last).filter(|&d| ids.strides()[d] == 0).try_fold(ids, |ids, d| ids.narrow(d, 0..1))
}

fn sort_call<'a>(rows: View<'a>, order: &'a mut ViewMut) -> super::sort::Call<'a> {
    Sort::Ascending.call(rows, rows.shape().len() - 1, order.view_mut())
}
