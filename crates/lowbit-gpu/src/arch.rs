//! What each GPU architecture can do, as data.

use crate::{Error, Result};

/// The capabilities of one GPU architecture. Kernels and their plans choose by these, never by name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Arch {
    /// The compiler's name for the target, such as `sm_90a` or `gfx942`.
    pub name: &'static str,
    /// Lanes in a wave.
    pub wave: u32,
    /// The most shared memory that one block may have, in bytes.
    pub shared_per_block: usize,
    /// The shared memory of one multiprocessor or compute unit, in bytes.
    pub shared_per_unit: usize,
    /// Whether a kernel can start before the previous one has ended.
    pub dependent_launch: bool,
    /// Whether it has Hopper's bulk copies, clusters and `wgmma`.
    pub hopper: bool,
    pub(crate) family: Family,
}

/// Architectures that share a compiler and a file of primitives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Family {
    Nvidia,
    Cdna,
}

const KIB: usize = 1024;

impl Arch {
    /// Every architecture that can be named.
    pub const ALL: &'static [Arch] = &[
        Self::nvidia("sm_80", 80, 164 * KIB),
        Self::nvidia("sm_86", 86, 100 * KIB),
        Self::nvidia("sm_89", 89, 100 * KIB),
        Self::nvidia("sm_90a", 90, 228 * KIB),
        Self::nvidia("sm_100", 100, 228 * KIB),
        Self::nvidia("sm_120", 120, 100 * KIB),
        Self::cdna("gfx942", 64 * KIB),
    ];

    /// The architecture of that name, in any letter case.
    pub fn named(name: &str) -> Result<&'static Arch> {
        let found = Self::ALL.iter().find(|arch| arch.name.eq_ignore_ascii_case(name));
        found.ok_or_else(|| Error::UnknownArch { name: name.to_owned() })
    }

    pub(crate) fn names() -> String {
        Self::ALL.iter().map(|arch| arch.name).collect::<Vec<_>>().join(", ")
    }

    /// The row for an NVIDIA card, made up from the card's own figures if the table has none.
    pub(crate) fn of_nvidia_card(capability: u32, shared_per_unit: usize) -> Option<&'static Arch> {
        let name = format!("sm_{capability}");
        let listed = Self::ALL.iter().find(|arch| arch.name.trim_end_matches('a') == name);
        let unlisted = || &*Box::leak(Box::new(Self::nvidia(name.leak(), capability, shared_per_unit)));
        (capability >= 80).then(|| listed.unwrap_or_else(unlisted))
    }

    const fn nvidia(name: &'static str, capability: u32, shared_per_unit: usize) -> Self {
        Self {
            name,
            wave: 32,
            // The driver keeps 1 KiB of each block's shared memory.
            shared_per_block: shared_per_unit.saturating_sub(KIB),
            shared_per_unit,
            dependent_launch: capability >= 90,
            hopper: capability == 90,
            family: Family::Nvidia,
        }
    }

    const fn cdna(name: &'static str, shared: usize) -> Self {
        Self {
            name,
            wave: 64,
            shared_per_block: shared,
            shared_per_unit: shared,
            dependent_launch: false,
            hopper: false,
            family: Family::Cdna,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cards_map_to_rows() {
        assert_eq!(Arch::of_nvidia_card(90, 0), Arch::named("SM_90A").ok());
        assert_eq!(Arch::of_nvidia_card(75, 64 * KIB), None);
        let newer = Arch::of_nvidia_card(121, 100 * KIB).unwrap();
        assert_eq!((newer.name, newer.shared_per_block, newer.hopper), ("sm_121", 99 * KIB, false));
    }
}
