//! Linking two processes, through the driver's IPC handles.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;
use std::time::Duration;

use lowbit_gpu::MemoryHandle;

use super::link::{Link, Mailbox, OP, driver_error};
use crate::error::require;
use crate::{Result, Stream};

/// How a handle starts. The digit changes with the layout of a handle or of a mailbox.
const MARK: u64 = u64::from_le_bytes(*b"lowbit/1");

/// One end of a [`Link`] to another process of this machine, before it has met the other end.
///
/// Each process makes one, sends its [`handle`](Self::handle) to the other by any means, and [`join`](Self::join)s with
/// the handle that it gets. The memory, `8 × tokens × columns` bytes an end, is freed only when the processes end, so make
/// a link once. Two processes that share a GPU take turns on it, which costs milliseconds a call.
///
/// ```no_run
/// # use std::time::Duration;
/// # use lowbit::{Device, LinkOffer};
/// # let (rank, exchange) = (0, |handle: [u8; 128]| handle);
/// let stream = Device::cuda(rank)?.stream()?;
/// let offer = LinkOffer::new(&stream, [8, 4096], Duration::from_secs(10))?;
/// let theirs = exchange(offer.handle());
/// let link = offer.join(theirs)?;
/// # Ok::<(), lowbit::Error>(())
/// ```
pub struct LinkOffer {
    own: Mailbox,
    memory: MemoryHandle,
}

impl LinkOffer {
    /// An end with room for `[tokens, columns]`, and a `patience` as in [`Link::pair`]. It waits for the stream.
    pub fn new(stream: &Stream, room: [usize; 2], patience: Duration) -> Result<Self> {
        let mut memory = MemoryHandle([0; _]);
        let own = Mailbox::new(stream, room, patience, |queue, bytes| {
            let buffer;
            (buffer, memory) = queue.gpu().alloc_exported(bytes)?;
            Ok(buffer)
        })?;
        Ok(Self { own, memory })
    }

    /// What the other process needs. Any process that has it can read and write the rows that are summed.
    pub fn handle(&self) -> [u8; 128] {
        let [tokens, columns] = self.own.room.map(|size| size as u64);
        let facts = [MARK, self.driver(), this_process(), tokens, columns, 0, 0, 0];
        bytemuck::cast([bytemuck::cast(facts), self.memory.0])
    }

    /// Opens the other end, whose room must be the same. It does not wait for the other process to join.
    pub fn join(self, theirs: [u8; 128]) -> Result<Link> {
        let [facts, memory]: [[u8; 64]; 2] = bytemuck::cast(theirs);
        let [mark, driver, process, tokens, columns, ..]: [u64; 8] = bytemuck::cast(facts);
        let (gpu, room) = (self.own.buffer.gpu(), self.own.room);
        require!(mark == MARK, Argument, OP, "these bytes are not the handle of a link, or are of another release");
        require!(driver == self.driver(), Argument, OP, "the other end has another driver than {gpu}");
        require!(process != this_process(), Argument, OP, "the handle is from this process, not from the other");
        let is_alike = [tokens, columns] == room.map(|size| size as u64);
        require!(is_alike, Shape, OP, "this end has room for {room:?}, but the other for [{tokens}, {columns}]");
        let theirs = gpu.import(MemoryHandle(memory), self.own.buffer.len()).map_err(driver_error)?;
        Ok(Link { own: self.own, theirs })
    }

    fn driver(&self) -> u64 {
        self.own.buffer.gpu().driver() as u64
    }
}

/// A number of this process's own. Its id would not do, since two containers may use the same.
fn this_process() -> u64 {
    static KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    KEY.hash_one(std::process::id())
}

impl fmt::Debug for LinkOffer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "an offer of a link for {:?} on {}", self.own.room, self.own.buffer.gpu())
    }
}
