//! Memory that another GPU's kernels can reach, in this process or another.

use crate::{Buffer, Driver, Error, Gpu, Out, Result, Stream};

/// A buffer as one GPU reaches it, from [`Buffer::reached_from`] or [`Gpu::import`]. It keeps the memory alive.
#[derive(Debug)]
pub struct PeerBuffer {
    buffer: Buffer,
    visitor: Gpu,
}

/// How another process of this machine finds a buffer, from [`Gpu::alloc_exported`]. Any process that has these bytes
/// can read and write it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryHandle(pub [u8; 64]);

impl Buffer {
    /// Lets the kernels of `visitor` read and write a buffer from [`Stream::alloc_for_peers`]. That is the buffer's own
    /// GPU, or one with peer access to it.
    pub fn reached_from(&self, visitor: &Gpu) -> Result<PeerBuffer> {
        let owner = self.gpu();
        let suits = visitor.driver() == owner.driver() && (self.0.is_shared || owner.has_coherent_pool());
        let is_reachable = suits && (visitor == owner || visitor.device.backend.enable_peer(owner.ordinal())?);
        if !is_reachable {
            return Err(visitor.unsupported(format!("peer access to {self:?}")));
        }
        Ok(PeerBuffer { buffer: Buffer(self.0.clone()), visitor: visitor.clone() })
    }
}

impl Gpu {
    /// Uninitialised memory like that of [`Stream::alloc_for_peers`], with the handle that another process gives to
    /// [`import`](Self::import).
    ///
    /// It is freed only when this process ends: both vendors forbid freeing it while another has it mapped, and there is
    /// no telling when that ends.
    pub fn alloc_exported(&self, bytes: usize) -> Result<(Buffer, MemoryHandle)> {
        let buffer = self.alloc_shared(bytes)?;
        let handle = self.device.backend.export(buffer.0.address).ok_or_else(|| self.unsupported(SHARING.into()))??;
        Ok((buffer, handle))
    }

    /// Maps the first `bytes` of another process's buffer, until this process ends.
    pub fn import(&self, handle: MemoryHandle, bytes: usize) -> Result<PeerBuffer> {
        let (address, len) = self.device.backend.import(handle).ok_or_else(|| self.unsupported(SHARING.into()))??;
        if bytes > len {
            return Err(Error::OutOfBounds { offset: 0, bytes, len });
        }
        Ok(PeerBuffer { buffer: Buffer::new(self, address, bytes, None, true), visitor: self.clone() })
    }

    /// Whether its ordinary memory shows another GPU's writes while a kernel runs.
    fn has_coherent_pool(&self) -> bool {
        self.driver() != Driver::Hip
    }

    fn alloc_shared(&self, bytes: usize) -> Result<Buffer> {
        let reserve = || self.device.backend.reserve_shared(bytes.max(1));
        // The pool may hold memory that nothing uses.
        let address = match reserve()? {
            None => self.trim().and_then(|()| reserve())?,
            address => address,
        };
        let Some(address) = address else {
            let (free, total) = self.memory()?;
            return Err(Error::OutOfMemory { requested: bytes, free, total });
        };
        Ok(Buffer::new(self, address, bytes, None, true))
    }

    fn unsupported(&self, what: String) -> Error {
        Error::Unsupported { device: self.to_string(), what }
    }
}

const SHARING: &str = "memory that processes share";

impl Stream {
    /// Uninitialised memory in which kernels of several GPUs can signal each other as they run. On AMD's GPUs it is
    /// uncached, and is freed only when the process ends.
    pub fn alloc_for_peers(&self, bytes: usize) -> Result<Buffer> {
        if self.gpu().has_coherent_pool() { self.alloc(bytes) } else { self.gpu().alloc_shared(bytes) }
    }

    /// The address at which the next launch reads or writes a peer's buffer.
    pub fn peer_output(&self, peer: &PeerBuffer) -> Result<Out> {
        self.gpu().device.check_owns("the peer's buffer", peer.visitor.device)?;
        self.hold(&peer.buffer);
        peer.buffer.address_of(0, 0).map(Out)
    }
}
