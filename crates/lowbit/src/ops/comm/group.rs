//! GPUs that work on one model together.

use std::fmt;
use std::time::Duration;

use lowbit_gpu::{Gpu, Summand};

use crate::error::require;
use crate::stream::Queue;
use crate::{DType, Device, Result, Stream, ViewMut};

/// One GPU's place among several, in this process or others, through NCCL or RCCL. Each rank has a GPU of its own.
///
/// ```no_run
/// # use std::time::Duration;
/// # use lowbit::{DType, Device, Group, Tensor};
/// let id = Group::new_id(&Device::cuda(0)?)?;
/// let work = move |rank| {
///     let stream = Device::cuda(rank)?.stream()?;
///     let mut group = Group::join(stream.device(), id, rank, 2, Duration::from_secs(60))?;
///     let mut partial = Tensor::zeros(&stream, DType::F32, [8, 4096])?;
///     group.all_reduce(&stream, &mut partial)?;
///     stream.synchronize()
/// };
/// let other = std::thread::spawn(move || work(1));
/// work(0).and(other.join().unwrap())
/// # ?; Ok::<(), lowbit::Error>(())
/// ```
pub struct Group {
    inner: lowbit_gpu::Group,
    rank: usize,
    ranks: usize,
}

impl Group {
    /// The name of a new group. One rank makes it, and gives it to the others by any means.
    pub fn new_id(device: &Device) -> Result<[u8; 128]> {
        Ok(lowbit_gpu::GroupId::new(gpu(device)?)?.0)
    }

    /// Joins as `rank` of `ranks`. It returns when all have joined, or fails after `patience`.
    pub fn join(device: &Device, id: [u8; 128], rank: usize, ranks: usize, patience: Duration) -> Result<Self> {
        require!(rank < ranks && ranks <= u16::MAX.into(), Argument, "join", "there is no rank {rank} of {ranks}");
        let inner =
            lowbit_gpu::Group::join(gpu(device)?, lowbit_gpu::GroupId(id), rank as u16, ranks as u16, patience)?;
        Ok(Self { inner, rank, ranks })
    }

    /// This GPU's number, from zero.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of GPUs.
    pub fn ranks(&self) -> usize {
        self.ranks
    }

    /// Replaces `x`, which is contiguous, with its sum over the ranks.
    ///
    /// Every rank makes the same calls in the same order, on one type and size. The stream waits for the others, with no
    /// limit. A graph that holds this call must be dropped before the group.
    pub fn all_reduce<'a>(&mut self, stream: &Stream, x: impl Into<ViewMut<'a>>) -> Result<()> {
        const OP: &str = "all_reduce";
        let x = x.into();
        x.require_on(stream, OP, "x")?;
        let Queue::Gpu(queue) = &stream.queue else { return Err(stream.device().unsupported(WHAT)) };
        let kind = match x.dtype() {
            DType::F32 => Some(Summand::F32),
            DType::F16 => Some(Summand::F16),
            DType::Bf16 => Some(Summand::Bf16),
            DType::F64 => Some(Summand::F64),
            DType::U8 => Some(Summand::U8),
            DType::U32 => Some(Summand::U32),
            DType::I32 => Some(Summand::I32),
            DType::I64 => Some(Summand::I64),
            _ => None,
        };
        let Some(kind) = kind else {
            return Err(crate::Error::DType { op: OP, reason: format!("{} cannot be summed", x.dtype()) });
        };
        let count = x.shape().iter().product();
        let is_dense = x.view().reshape([count]).is_ok_and(|flat| count <= 1 || flat.strides() == [1]);
        require!(is_dense, Shape, OP, "x has the strides {:?}, and is not contiguous", x.strides());
        Ok(self.inner.all_reduce(queue, x.place(), count, kind)?)
    }
}

const WHAT: &str = "groups of GPUs";

fn gpu(device: &Device) -> Result<&Gpu> {
    device.0.as_ref().ok_or_else(|| device.unsupported(WHAT))
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "rank {} of {}", self.rank, self.ranks)
    }
}
