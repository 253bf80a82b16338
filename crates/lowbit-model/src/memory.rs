//! How much memory a device has left.

use std::fs;

use lowbit::Device;

use crate::Result;

/// The bytes that a device can still give. Of a host's memory only Linux tells, and there a container may allow less
/// than the machine has.
pub(crate) fn free_memory(device: &Device) -> Result<Option<u64>> {
    device.release_unused_memory()?;
    if let Some(memory) = device.memory()? {
        return Ok(Some(memory.free));
    }
    let number_after = |path, label| -> Option<u64> {
        fs::read_to_string(path).ok()?.split_once(label)?.1.split_whitespace().next()?.parse().ok()
    };
    let available = number_after("/proc/meminfo", "MemAvailable:").map(|kib| kib << 10);
    let allowed = number_after("/sys/fs/cgroup/memory.max", "");
    let taken = number_after("/sys/fs/cgroup/memory.stat", "anon ").unwrap_or(0);
    Ok(available.into_iter().chain(allowed.map(|allowed| allowed.saturating_sub(taken))).min())
}

pub(crate) fn mebibytes(bytes: u64) -> u64 {
    bytes.div_ceil(1 << 20)
}
