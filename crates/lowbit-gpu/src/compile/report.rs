//! Reads a kernel's figures from its binary and from its compiler's log.

use object::{Object, ObjectSection, ObjectSymbol};

/// `lowbit_shape` in device/entry.cuh.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shape {
    pub threads: u32,
    pub shared_bytes: u32,
    pub cluster: u32,
    pub spreads: bool,
}

impl Shape {
    pub(super) fn read(binary: &[u8]) -> Option<Self> {
        let bytes = in_object(binary).or_else(|| in_ptx(binary))?;
        let words: [[u8; 4]; 4] = bytes.as_chunks().0.try_into().ok()?;
        let [threads, shared_bytes, cluster, spreads] = words.map(u32::from_le_bytes);
        Some(Self { threads, shared_bytes, cluster, spreads: spreads != 0 })
    }
}

fn in_object(binary: &[u8]) -> Option<Vec<u8>> {
    let file = object::File::parse(binary).ok()?;
    let symbol = file.symbol_by_name("lowbit_shape")?;
    let section = file.section_by_index(symbol.section_index()?).ok()?;
    Some(section.data_range(symbol.address(), symbol.size()).ok()??.into())
}

/// From a line such as `.global .align 4 .b8 lowbit_shape[16] = {128, 0, 0, 0, 1};`, which leaves out final zeros.
fn in_ptx(text: &[u8]) -> Option<Vec<u8>> {
    let (_, declaration) = str::from_utf8(text).ok()?.split_once(".b8 lowbit_shape[")?;
    let (len, rest) = declaration.split_once("] = {")?;
    let (values, _) = rest.split_once('}')?;
    let mut bytes = values.split(',').map(|byte| byte.trim().parse().ok()).collect::<Option<Vec<u8>>>()?;
    bytes.resize(len.parse().ok()?, 0);
    Some(bytes)
}

// A log is either ptxas's, whose figures precede their labels, or clang's, whose figures follow them.

pub(super) fn registers(log: &str) -> u32 {
    before(log, " registers") + after(log, " VGPRs: ") + after(log, " AGPRs: ")
}

pub(super) fn spill_bytes(log: &str) -> u32 {
    before(log, " bytes spill stores") + 4 * after(log, " VGPRs Spill: ")
}

pub(super) fn stack_bytes(log: &str) -> u32 {
    before(log, " bytes stack frame") + after(log, " ScratchSize [bytes/lane]: ")
}

fn before(log: &str, label: &str) -> u32 {
    log.match_indices(label).filter_map(|(at, _)| log[..at].rsplit(' ').next()?.parse().ok()).max().unwrap_or(0)
}

fn after(log: &str, label: &str) -> u32 {
    log.split(label).skip(1).filter_map(|rest| rest.split_whitespace().next()?.parse().ok()).max().unwrap_or(0)
}
