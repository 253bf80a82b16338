//! What the machine has.

use std::collections::HashSet;
use std::fs::read_to_string;
use std::sync::LazyLock;

/// The hardware threads that the process may use, by its affinity and its quota.
pub(super) fn logical_cores() -> usize {
    static COUNT: LazyLock<usize> = LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
    *COUNT
}

/// The physical cores among them. Two threads on one core only contend for its vector units.
pub(super) fn physical_cores() -> usize {
    static COUNT: LazyLock<usize> =
        LazyLock::new(|| allowed_cores().unwrap_or_else(num_cpus::get_physical).clamp(1, logical_cores()));
    *COUNT
}

/// Linux lists the processors of the affinity mask, and for each the ones that share its core.
fn allowed_cores() -> Option<usize> {
    let allowed = processors(&field("/proc/self/status", "Cpus_allowed_list")?)?;
    let siblings = |cpu| read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")).ok();
    let cores: HashSet<_> = allowed.into_iter().filter_map(siblings).collect();
    (!cores.is_empty()).then_some(cores.len())
}

/// Reads a list such as `0-3,8`.
fn processors(list: &str) -> Option<Vec<usize>> {
    let mut all = Vec::new();
    for range in list.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        all.extend(first.parse::<usize>().ok()?..=last.parse().ok()?);
    }
    Some(all)
}

pub(super) fn processor_name() -> String {
    field("/proc/cpuinfo", "model name").unwrap_or_else(|| std::env::consts::ARCH.to_owned())
}

/// The value on a file's first line of the form `name: value`.
fn field(path: &str, name: &str) -> Option<String> {
    let text = read_to_string(path).ok()?;
    let (_, value) = text.lines().filter_map(|line| line.split_once(':')).find(|(key, _)| key.trim() == name)?;
    Some(value.trim().to_owned())
}

#[cfg(test)]
mod tests {
    #[test]
    fn lists_of_processors_are_read() {
        assert_eq!(super::processors("0-2,8,10-11"), Some(vec![0, 1, 2, 8, 10, 11]));
        assert_eq!(super::processors("all"), None);
    }
}
