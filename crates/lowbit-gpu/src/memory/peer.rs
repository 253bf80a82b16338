//! Memory that another GPU's kernels can reach.

use crate::arch::Family;
use crate::{Buffer, Error, Gpu, Out, Result, Stream};

/// A buffer as one GPU reaches it, from [`Buffer::reached_from`]. It keeps the memory alive.
#[derive(Debug)]
pub struct PeerBuffer {
    buffer: Buffer,
    visitor: Gpu,
}

impl Buffer {
    /// Lets the kernels of `visitor` read and write this buffer. That is the buffer's own GPU, or one with peer access
    /// to it. AMD's are refused: their ordinary memory is not coherent while a kernel runs.
    pub fn reached_from(&self, visitor: &Gpu) -> Result<PeerBuffer> {
        let owner = self.gpu();
        let is_nvidia = visitor.arch().family == Family::Nvidia && visitor.driver() == owner.driver();
        let is_reachable = is_nvidia && (visitor == owner || visitor.device.backend.enable_peer(owner.ordinal())?);
        if !is_reachable {
            return Err(Error::Unsupported { device: visitor.to_string(), what: format!("peer access to {owner}") });
        }
        Ok(PeerBuffer { buffer: Buffer(self.0.clone()), visitor: visitor.clone() })
    }
}

impl Stream {
    /// The address at which the next launch reads or writes a peer's buffer.
    pub fn peer_output(&self, peer: &PeerBuffer) -> Result<Out> {
        self.gpu().device.check_owns("the peer's buffer", peer.visitor.device)?;
        self.hold(&peer.buffer);
        peer.buffer.address_of(0, 0).map(Out)
    }
}
