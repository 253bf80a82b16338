//! Host memory for tensors and packed weights.

use std::ops::{Deref, DerefMut};

use crate::{Error, Result};

pub(crate) const CACHE_LINE: usize = 64;

/// Bytes that start on a cache line.
pub(crate) struct HostBytes {
    memory: Vec<u8>,
    start: usize,
}

impl HostBytes {
    /// Pages cost nothing until they are touched, which an allocation of an aligned type would not give.
    pub fn zeros(len: usize) -> Result<Self> {
        let mut memory =
            bytemuck::try_zeroed_vec::<u8>(len.saturating_add(CACHE_LINE)).map_err(|()| Error::no_host_memory(len))?;
        let start = memory.as_ptr().align_offset(CACHE_LINE);
        memory.truncate(start + len);
        Ok(Self { memory, start })
    }
}

impl Deref for HostBytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.memory[self.start..]
    }
}

impl DerefMut for HostBytes {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.memory[self.start..]
    }
}
