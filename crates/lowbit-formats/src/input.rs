//! Mapping a file, and reading its header with a cursor that trusts no length.

use std::fs;
use std::path::Path;

use memmap2::Mmap;

use crate::error::{Error, Result, ensure, within_limit};

pub(crate) const MAX_TENSORS: usize = 1 << 20;
pub(crate) const MAX_HEADER: usize = 256 << 20;

pub(crate) fn map(path: &Path) -> Result<Mmap> {
    // Asked before opening, because opening a pipe waits for a writer.
    ensure!(fs::metadata(path)?.is_file(), "this is not a regular file");
    // SAFETY: the map is only read, as plain bytes. That no one rewrites the file in place meanwhile is a documented
    // condition of opening one; this crate's writers replace files by renaming, which leaves a map as it was.
    let map = unsafe { Mmap::map(&fs::File::open(path)?) }?;
    if map.starts_with(b"version https://git-lfs") { Err(Error::LfsPointer) } else { Ok(map) }
}

/// Reads a file from its start.
pub(crate) struct Cursor<'a> {
    bytes: &'a [u8],
    position: usize,
}

impl<'a> Cursor<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, position: 0 }
    }

    pub fn position(&self) -> usize {
        self.position
    }

    /// Holds a count from the file against the bytes that remain and the limit on headers, before anything is allocated
    /// for it.
    pub fn expect(&self, what: &'static str, count: u64, least_bytes_each: usize) -> Result<usize> {
        let needed = u128::from(count) * least_bytes_each as u128;
        let left = self.bytes.len() - self.position;
        if needed > left as u128 {
            return Err(Error::Truncated { what, needed, left });
        }
        within_limit("bytes of header", self.position as u64 + needed as u64, MAX_HEADER)?;
        Ok(count as usize)
    }

    pub fn take(&mut self, what: &'static str, len: u64) -> Result<&'a [u8]> {
        let start = self.position;
        self.position += self.expect(what, len, 1)?;
        Ok(&self.bytes[start..self.position])
    }

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut array = [0; N];
        array.copy_from_slice(self.take("a field of the header", N as u64)?);
        Ok(array)
    }

    pub fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    pub fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_le_bytes)
    }

    pub fn text(&mut self, len: u64) -> Result<&'a str> {
        let start = self.position;
        let text = str::from_utf8(self.take("a string", len)?);
        text.map_err(|_| Error::Invalid(format!("the string at byte {start} is not UTF-8")))
    }
}
