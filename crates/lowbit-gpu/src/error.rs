//! What can go wrong on a device.

/// The result of a call to the runtime.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure of the runtime, a driver or a compiler.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message shows what its fields mean")]
pub enum Error {
    /// The vendor's driver is missing, too old or cannot start.
    #[error("no usable GPU driver: {0}")]
    NoDriver(String),
    /// The driver works, and has no device of that number.
    #[error("there is no GPU {ordinal}: the driver reports {count}")]
    NoDevice { ordinal: usize, count: usize },
    /// The name is not in [`Arch::ALL`](crate::Arch::ALL).
    #[error("unknown GPU architecture {name:?}: expected one of {}", crate::Arch::names())]
    UnknownArch { name: String },
    /// The device cannot do what was asked.
    #[error("{device} does not support {what}")]
    Unsupported { device: String, what: String },
    /// A compiler is missing; the text says how to get it.
    #[error("{0}")]
    NoCompiler(String),
    /// The compiler refused a kernel.
    #[error("cannot compile {kernel} for {target}:\n{log}")]
    Compile { kernel: String, target: String, log: String },
    /// Compiled kernels cannot be saved.
    #[error("cannot write in {}: {reason}", path.display())]
    Write { path: std::path::PathBuf, reason: String },
    /// A kernel's `Shared` does not fit in a block.
    #[error("{kernel} needs {needed} bytes of shared memory, and {arch} has {limit} a block")]
    SharedMemory { kernel: String, arch: &'static str, needed: usize, limit: usize },
    /// The device is full. Smaller requests may still succeed.
    #[error("out of GPU memory: {requested} bytes requested, {free} of {total} free")]
    OutOfMemory { requested: usize, free: usize, total: usize },
    /// A range does not lie inside its buffer.
    #[error("{bytes} bytes at offset {offset} do not fit in a buffer of {len} bytes")]
    OutOfBounds { offset: usize, bytes: usize, len: usize },
    /// A copy would read bytes that it also writes.
    #[error("the source and the destination of a copy overlap")]
    OverlappingCopy,
    /// A buffer, kernel, event or graph was given to another device than its own.
    #[error("{what} belongs to {owner}, and was used on {user}")]
    WrongDevice { what: &'static str, owner: String, user: String },
    /// A kernel was launched with another kernel's arguments.
    #[error("{kernel} takes {expected}, and was given {given}")]
    WrongArgs { kernel: &'static str, expected: &'static str, given: &'static str },
    /// The number of blocks is too large, or does not fill the last cluster.
    #[error("cannot launch {blocks} blocks of {kernel}: expected a multiple of {cluster} below 2^31")]
    Grid { kernel: &'static str, blocks: u64, cluster: u32 },
    /// The hardware cannot describe that matrix.
    #[error("invalid tensor map: {0}")]
    TensorMap(&'static str),
    /// The call cannot be part of a graph.
    #[error("cannot {0} while the stream is capturing a graph")]
    DuringCapture(&'static str),
    /// A kernel stored this code in its stream's fault word.
    #[error("a kernel reported fault {0}")]
    Fault(u32),
    /// The simulator caught a kernel doing what a GPU would get wrong.
    #[error("{kernel} failed in the simulator: {reason}")]
    Simulation { kernel: String, reason: String },
    /// A call to the driver failed.
    #[error("{call} failed: {message}")]
    Driver { call: &'static str, message: String },
}
