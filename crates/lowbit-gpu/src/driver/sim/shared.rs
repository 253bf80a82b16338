//! A simulated GPU's memory that other processes can map: a temporary file, whose handle is its name.

use std::collections::BTreeMap;
use std::fs::File;
use std::{io, process};

use memmap2::MmapRaw;

use crate::MemoryHandle;

/// The files, by the address of their memory. They stay open, and so keep their names.
#[derive(Default)]
pub(super) struct SharedMemory(BTreeMap<u64, File>);

impl SharedMemory {
    pub fn reserve(&mut self, bytes: usize) -> io::Result<u64> {
        let file = tempfile::tempfile()?;
        file.set_len(bytes as u64)?;
        let (address, _) = map_for_good(&file)?;
        self.0.insert(address, file);
        Ok(address)
    }

    pub fn export(&self, address: u64) -> Option<MemoryHandle> {
        let mut handle = MemoryHandle([0; _]);
        handle.0[..4].copy_from_slice(&process::id().to_le_bytes());
        handle.0[4..8].copy_from_slice(&descriptor(self.0.get(&address)?).to_le_bytes());
        Some(handle)
    }
}

pub(super) fn import(handle: MemoryHandle) -> io::Result<(u64, usize)> {
    let [process, descriptor] = [0, 1].map(|word| u32::from_le_bytes(handle.0.as_chunks().0[word]));
    map_for_good(&File::options().read(true).write(true).open(format!("/proc/{process}/fd/{descriptor}"))?)
}

fn map_for_good(file: &File) -> io::Result<(u64, usize)> {
    let memory = Box::leak(Box::new(MmapRaw::map_raw(file)?));
    Ok((memory.as_mut_ptr().expose_provenance() as u64, memory.len()))
}

fn descriptor(file: &File) -> u32 {
    cfg_select! {
        unix => { std::os::fd::AsRawFd::as_raw_fd(file) as u32 }
        _ => { unreachable!("the simulator, which has opened {file:?}, runs on Linux") }
    }
}
