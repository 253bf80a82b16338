//! Two ranks that add their rows by writing to each other's memory. The kernel is the linear op's linked.cu.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use lowbit_gpu::{Buffer, Driver, Out, PeerBuffer, kernel_args};

use crate::error::{Fault, require};
use crate::stream::Queue;
use crate::weight::MAX_EXTENT;
use crate::{Error, Result, Stream};

pub(super) const OP: &str = "link";

/// The blocks of a launch that may wait for one token of the other rank: one for each part of a merged matmul.
pub(crate) const MAX_WAITING_BLOCKS: usize = 3;
/// A launch's blocks are counted in 20 bits.
const MAX_TOKENS: usize = 1 << 16;
/// The size of `Label` in linked.cu, and how much of the first one starts as zeros.
const LABEL_BYTES: usize = 128;
const HEADER_BYTES: usize = 16;

kernel_args! {
    pub(crate) struct LinkArgs {
        own: Out,
        theirs: Out,
        fault_word: Out,
        slot_bytes: u64,
        /// In nanoseconds.
        patience: u64,
        fault: u32,
    }
}

/// One end of a one-shot all-reduce between two streams, for [`Producer::summed_over`](crate::Producer::summed_over).
///
/// The streams are on one GPU, or on two with peer access. [`pair`](Self::pair) links two of one process, and
/// [`LinkOffer`](crate::LinkOffer) two processes. Both ranks make the same calls in
/// the same order, and a call can be captured in a graph. If the other rank is later than the link's patience, or its
/// rows differ in shape or type, the results are NaN and the stream's next synchronization is
/// [`Error::LinkBroken`]. So is every later call, at both ends.
///
/// Give each rank a thread: a call may wait for its GPU, as when it loads a kernel. Links have run with both ranks on
/// one H100, not between two GPUs, and on no AMD GPU.
///
/// ```no_run
/// # use std::{thread, time::Duration};
/// # use lowbit::{DType, Device, Link, Producer, RmsNorm, Stream, Tensor};
/// fn rank(stream: Stream, mut link: Link) -> lowbit::Result<()> {
///     # let [partial, residual, mut sum, mut out] = [(); 4].map(|()| Tensor::zeros(&stream, DType::Bf16, [8, 4096]).unwrap());
///     let norm = Producer::add_rms_norm(RmsNorm::new(1e-5), &partial, &residual, &mut sum);
///     norm.summed_over(&mut link).run(&stream, &mut out)?;
///     stream.synchronize()
/// }
/// let (first, second) = (Device::cuda(0)?.stream()?, Device::cuda(1)?.stream()?);
/// let [near, far] = Link::pair([&first, &second], [8, 4096], Duration::from_secs(10))?;
/// let other = thread::spawn(move || rank(second, far));
/// rank(first, near).and(other.join().unwrap())?;
/// # Ok::<(), lowbit::Error>(())
/// ```
pub struct Link {
    pub(super) own: Mailbox,
    pub(super) theirs: PeerBuffer,
}

/// One rank's memory, with all else that it knows without the other.
pub(super) struct Mailbox {
    pub buffer: Buffer,
    stream: Arc<()>,
    pub room: [usize; 2],
    patience: Duration,
}

impl Link {
    /// The two ends, in the streams' order, with room for `[tokens, columns]`. It waits for both streams.
    ///
    /// The `patience` should cover a first call's compiling, unless the kernels are in the cache.
    ///
    /// Ranks that share a GPU have room for one token for every six SMs, since a waiting rank must not fill
    /// it. They must allocate and load their kernels before they start, which capturing a graph does.
    ///
    /// On AMD's GPUs the link's memory, `8 × tokens × columns` bytes an end, is freed only when the process ends.
    pub fn pair(streams: [&Stream; 2], room: [usize; 2], patience: Duration) -> Result<[Self; 2]> {
        let [first, second] = streams;
        require!(!std::ptr::eq(first, second), Argument, OP, "both ends are on one stream");
        let mailbox = |stream| Mailbox::new(stream, room, patience, lowbit_gpu::Stream::alloc_for_peers);
        let (near, far) = (mailbox(first)?, mailbox(second)?);
        let gpu = near.buffer.gpu();
        if gpu == far.buffer.gpu() && matches!(gpu.driver(), Driver::Cuda | Driver::Hip) {
            let (tokens, most) = (room[0], gpu.sm_count() as usize / (2 * MAX_WAITING_BLOCKS));
            require!(
                tokens <= most,
                Shape,
                OP,
                "there are {tokens} tokens; with both ranks on {gpu} the limit is {most}"
            );
        }
        let to_far = far.buffer.reached_from(gpu).map_err(driver_error)?;
        let to_near = near.buffer.reached_from(far.buffer.gpu()).map_err(driver_error)?;
        Ok([Self { own: near, theirs: to_far }, Self { own: far, theirs: to_near }])
    }

    /// Gives this end to another stream of its device.
    ///
    /// The end's calls take turns, so see to it that those on the old stream have ended before the new one runs any.
    /// Calls that overlap give wrong sums or break the link.
    pub fn move_to(&mut self, stream: &Stream) -> Result<()> {
        let gpu = self.own.buffer.gpu();
        let is_near = matches!(&stream.queue, Queue::Gpu(queue) if queue.gpu() == gpu);
        require!(is_near, Argument, OP, "the link is on {gpu}, but the stream on {}", stream.device());
        self.own.stream = stream.identity.clone();
        Ok(())
    }

    /// Refuses a call that this end cannot serve.
    pub(crate) fn check(&self, op: &'static str, stream: &Stream, shape @ [m, k]: [usize; 2]) -> Result<()> {
        let room @ [tokens, columns] = self.own.room;
        require!(Arc::ptr_eq(&self.own.stream, &stream.identity), Argument, op, "the link is another stream's");
        // It would take no turn, and the other rank's call would meet the next one.
        require!(m > 0 && k > 0, Shape, op, "x is {shape:?}, but a link cannot sum nothing");
        require!(m <= tokens && k <= columns, Shape, op, "x is {shape:?}, but the link has room for {room:?}");
        Ok(())
    }

    pub(crate) fn args(&self, stream: &lowbit_gpu::Stream) -> Result<LinkArgs> {
        Ok(LinkArgs {
            theirs: stream.peer_output(&self.theirs)?,
            own: stream.output(&self.own.buffer, 0),
            fault_word: stream.fault_word(),
            slot_bytes: slot_bytes(self.own.room[1]) as u64,
            patience: self.own.patience.as_nanos().try_into().unwrap_or(u64::MAX),
            fault: Fault::Link as u32,
        })
    }
}

fn slot_bytes(columns: usize) -> usize {
    LABEL_BYTES + (columns * size_of::<f32>()).next_multiple_of(LABEL_BYTES)
}

/// Keeps `Unsupported` what it is.
pub(super) fn driver_error(error: lowbit_gpu::Error) -> Error {
    match error {
        lowbit_gpu::Error::Unsupported { device, what } => Error::Unsupported { device, what },
        error => error.into(),
    }
}

impl Mailbox {
    /// All ones but for the header: no label names a turn, and every row is NaN in any type.
    pub fn new(
        stream: &Stream,
        room @ [tokens, columns]: [usize; 2],
        patience: Duration,
        alloc: impl FnOnce(&lowbit_gpu::Stream, usize) -> lowbit_gpu::Result<Buffer>,
    ) -> Result<Self> {
        require!(tokens <= MAX_TOKENS, Shape, OP, "there are {tokens} tokens; the limit is {MAX_TOKENS}");
        require!(columns <= MAX_EXTENT, Shape, OP, "there are {columns} columns; the limit is {MAX_EXTENT}");
        let Queue::Gpu(queue) = &stream.queue else { return Err(stream.device().unsupported("links")) };
        let buffer = alloc(queue, (1 + 2 * tokens) * slot_bytes(columns)).map_err(driver_error)?;
        queue.fill(&buffer, 0, buffer.len(), 0xFF)?;
        queue.fill(&buffer, 0, HEADER_BYTES, 0)?;
        queue.synchronize()?;
        Ok(Self { buffer, stream: stream.identity.clone(), room, patience })
    }
}

impl fmt::Debug for Link {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "a link for {:?} on {}", self.own.room, self.own.buffer.gpu())
    }
}
