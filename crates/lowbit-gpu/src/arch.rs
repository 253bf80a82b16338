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
    /// The shared memory of one SM, in bytes. On CDNA that means a CU, and on RDNA a workgroup processor.
    pub shared_per_sm: usize,
    /// The 32-bit vector registers of one SM.
    pub registers_per_sm: usize,
    /// The most threads that one SM holds at once.
    pub threads_per_sm: usize,
    /// What one SM does in a clock.
    pub rates: Rates,
    /// The bytes of the largest tile of weights of which a wave can multiply two at once without spilling.
    pub paired_tile_bytes: usize,
    /// Whether loads from shared memory run beside a matmul's arithmetic, with bandwidth to spare.
    pub hides_shared_loads: bool,
    /// Whether kernels multiply f16 and int8 on matrix cores, rather than with dot products.
    pub matrix_cores: bool,
    /// Whether they take f16's subnormals for zeros.
    pub flushes_f16: bool,
    /// Whether its matrix cores also multiply fp8.
    pub fp8: bool,
    /// Whether they multiply MXFP4 with its scales.
    pub mxfp4: bool,
    /// Whether they multiply NVFP4 with its scales.
    pub nvfp4: bool,
    /// Whether its [`rates`](Self::rates) make int8 much the faster way through a prompt. A stand-in keeps the answer of
    /// the architecture that it stands in for.
    pub prefers_int8: bool,
    /// Whether a thread can copy from global to shared memory without waiting, as with `cp.async`.
    pub async_copies: bool,
    /// Whether it has programmatic dependent launch (PDL): a kernel can start before the previous one has ended.
    pub pdl: bool,
    /// Whether kernels use its Tensor Memory Accelerator (TMA), with the barriers that count its bytes.
    pub tma: bool,
    /// Whether kernels use its thread block clusters, with their distributed shared memory.
    pub clusters: bool,
    /// Whether it has the warpgroup matrix instruction, `wgmma`. That implies `tma` and `clusters`.
    pub wgmma: bool,
    /// The SMs of its best-known GPU.
    pub(crate) typical_sms: u32,
    pub(crate) family: Family,
    /// `ISA` in device code: the first target of the family that has the same primitives.
    pub(crate) isa: u32,
    /// The architecture of the GPU itself, where that only [stands in](Self::standing_in_for) for this one.
    stand_in: Option<&'static Arch>,
}

/// Peak rates of one SM in a clock, from the maker's figures for an architecture's best-known GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Rates {
    /// Multiply-adds of f16 with f32 sums, by the instructions that every architecture of the family has.
    pub f16: u32,
    /// Multiply-adds of int8.
    pub int8: u32,
    /// Bytes from device memory, when all SMs read.
    pub bytes: u32,
}

impl Rates {
    /// Scaling the dot products of int8 takes about as long again as they do, so twice the rate gains nothing.
    const fn favour_int8(self) -> bool {
        self.int8 >= 4 * self.f16
    }
}

const fn rates(f16: u32, int8: u32, bytes: u32) -> Rates {
    Rates { f16, int8, bytes }
}

/// Architectures that share their files of primitives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Family {
    Nvidia,
    Cdna,
    Rdna,
}

const KIB: usize = 1024;
const OLDEST_NVIDIA: u32 = 60;
/// The first of NVIDIA's targets with fp8.
const FP8_ISA: u32 = 89;
/// The small RDNA 3 chips, which have RDNA 2's register file: two thirds of their siblings'.
const FEWER_REGISTERS: [&str; 5] = ["gfx1102", "gfx1103", "gfx1150", "gfx1152", "gfx1153"];

impl Arch {
    /// Every architecture that can be named.
    pub const ALL: &'static [Arch] = &[
        Self::nvidia("sm_60", 60, 64 * KIB, 56),
        Self::nvidia("sm_61", 61, 96 * KIB, 28),
        Self::nvidia("sm_70", 70, 96 * KIB, 80),
        Self::nvidia("sm_75", 75, 64 * KIB, 40),
        Self::nvidia("sm_80", 80, 164 * KIB, 108),
        Self::nvidia("sm_86", 86, 100 * KIB, 82),
        Self::nvidia("sm_89", 89, 100 * KIB, 128),
        Self::nvidia("sm_90a", 90, 228 * KIB, 132),
        Self::nvidia("sm_100", 100, 228 * KIB, 148),
        Self::nvidia("sm_120", 120, 100 * KIB, 170),
        Self::cdna("gfx908", 0x908, 64 * KIB, 120),
        Self::cdna("gfx90a", 0x90a, 64 * KIB, 104),
        Self::cdna("gfx942", 0x942, 64 * KIB, 304),
        Self::cdna("gfx950", 0x950, 160 * KIB, 256),
        Self::rdna("gfx1030", 0x1030, 40),
        Self::rdna("gfx1100", 0x1100, 48),
        Self::rdna("gfx1151", 0x1100, 20),
        Self::rdna("gfx1201", 0x1200, 32),
    ];

    /// The architecture of that name, in any letter case. `sm_90`, as a GPU reports itself, is `sm_90a`.
    pub fn named(name: &str) -> Result<&'static Arch> {
        let name_in_table = if name.eq_ignore_ascii_case("sm_90") { "sm_90a" } else { name };
        let found = Self::ALL.iter().find(|arch| arch.name.eq_ignore_ascii_case(name_in_table));
        found.ok_or_else(|| Error::UnknownArch { name: name.to_owned() })
    }

    /// The abilities and the limits for an SM of `other`, on a GPU of this architecture. `None` if it lacks any of them.
    ///
    /// The one exception is the block-scaled `mma`, which it does without.
    pub(crate) fn standing_in_for(&'static self, other: &Arch) -> Option<Arch> {
        let other = &if self.nvfp4 { *other } else { other.without_block_scaled_mma() };
        let abilities = |arch: &Arch| [arch.pdl, arch.tma, arch.clusters, arch.wgmma];
        let has_abilities = abilities(self).into_iter().zip(abilities(other)).all(|(has, needs)| has || !needs);
        let has_instructions = self.family == other.family && self.isa >= other.isa && has_abilities;
        let has_room = self.shared_per_block >= other.shared_per_block;
        (has_instructions && has_room).then_some(Arch {
            shared_per_sm: other.shared_per_sm.min(self.shared_per_sm),
            threads_per_sm: other.threads_per_sm.min(self.threads_per_sm),
            rates: self.rates,
            stand_in: Some(self),
            ..*other
        })
    }

    /// For where those instructions are out of reach. FP4 then meets the values of its activations, as on other GPUs.
    pub(crate) fn without_block_scaled_mma(&self) -> Arch {
        if self.nvfp4 { Arch { mxfp4: false, nvfp4: false, isa: FP8_ISA, ..*self } } else { *self }
    }

    /// What the simulator has of it: all but TMA and clusters, which only kernels with `wgmma` cannot do without.
    pub(crate) fn simulated(&'static self) -> &'static Arch {
        if self.tma && !self.wgmma { Box::leak(Box::new(Arch { tma: false, clusters: false, ..*self })) } else { self }
    }

    /// The architecture that its kernels are compiled for.
    pub(crate) fn target(&self) -> &Arch {
        self.stand_in.unwrap_or(self)
    }

    /// Whether its kernels may hold instructions of ptx_sm90.cuh.
    pub(crate) fn uses_sm90_instructions(&self) -> bool {
        self.tma || self.clusters || self.wgmma
    }

    /// Whether this NVIDIA GPU is older than Turing, and so is unknown to CUDA 13.
    pub(crate) fn needs_cuda_12(&self) -> bool {
        self.target().isa < 75
    }

    /// Whether the simulator can run its kernels. For Blackwell those are the ones without TMA.
    pub fn can_be_simulated(&self) -> bool {
        !self.wgmma
    }

    pub(crate) fn names() -> String {
        Self::ALL.iter().map(|arch| arch.name).collect::<Vec<_>>().join(", ")
    }

    /// The row for an NVIDIA GPU, made up from the GPU's own figures if the table has none.
    pub(crate) fn of_nvidia_gpu(capability: u32, shared_per_sm: usize) -> Option<&'static Arch> {
        let name = format!("sm_{capability}");
        let listed = Self::ALL.iter().find(|arch| arch.name.trim_end_matches('a') == name);
        let unlisted = || &*Box::leak(Box::new(Self::nvidia(name.leak(), capability, shared_per_sm, 0)));
        (capability >= OLDEST_NVIDIA).then(|| listed.unwrap_or_else(unlisted))
    }

    /// The listed architecture that an AMD target is, or is a smaller sibling of: only their last digits may differ.
    pub(crate) fn like_amd_target(target: &str) -> Option<&'static Arch> {
        let series = |name: &'_ str| name.len() == target.len() && target.starts_with(&name[..name.len() - 1]);
        Self::ALL.iter().find(|arch| arch.name == target || arch.family == Family::Rdna && series(arch.name))
    }

    /// The row for an AMD GPU, which has the GPU's own target for a name.
    pub(crate) fn of_amd_gpu(target: &str) -> Option<&'static Arch> {
        let like = Self::like_amd_target(target)?;
        if like.name == target {
            return Some(like);
        }
        let registers_per_sm = if FEWER_REGISTERS.contains(&target) { 128 * KIB } else { like.registers_per_sm };
        Some(Box::leak(Box::new(Self { name: target.to_owned().leak(), registers_per_sm, ..*like })))
    }

    const fn nvidia(name: &'static str, capability: u32, shared_per_sm: usize, typical_sms: u32) -> Self {
        let rates = match capability {
            // It has no dot product of int8.
            ..61 => rates(64, 32, 8),
            61..75 => rates(64, 256, 8),
            75 => rates(256, 1024, 6),
            80 => rates(1024, 2048, 13),
            // `mma` reaches two thirds of the rate of `wgmma`.
            90 => rates(1344, 2688, 14),
            100..110 => rates(1024, 2048, 28),
            // A GeForce sums in f32 at half its rate.
            _ => rates(256, 1024, 5),
        };
        let is_rtx_50 = capability / 10 == 12;
        Self {
            name,
            wave: 32,
            shared_per_block: match capability {
                ..70 => 48 * KIB,
                70..80 => shared_per_sm,
                // The driver keeps 1 KiB of each block's shared memory.
                80.. => shared_per_sm.saturating_sub(KIB),
            },
            shared_per_sm,
            registers_per_sm: 64 * KIB,
            threads_per_sm: match capability {
                75 => 1024,
                86..=89 | 110.. => 1536,
                _ => 2048,
            },
            rates,
            paired_tile_bytes: usize::MAX,
            hides_shared_loads: false,
            matrix_cores: capability >= 75,
            flushes_f16: false,
            fp8: capability >= 89,
            mxfp4: is_rtx_50,
            nvfp4: is_rtx_50,
            prefers_int8: rates.favour_int8(),
            async_copies: capability >= 80,
            pdl: capability >= 90,
            tma: capability >= 90,
            // A GeForce has them too, but too little shared memory for the tilings that gain by them.
            clusters: capability >= 90 && capability < 110,
            wgmma: capability == 90,
            typical_sms,
            family: Family::Nvidia,
            isa: match capability {
                ..80 => capability,
                80..89 => 80,
                _ if is_rtx_50 => 120,
                89.. => FP8_ISA,
            },
            stand_in: None,
        }
    }

    const fn cdna(name: &'static str, isa: u32, shared: usize, typical_sms: u32) -> Self {
        let rates = match isa {
            0x908 | 0x90a => rates(512, 512, 8),
            0x942 => rates(1024, 2048, 8),
            0x950 => rates(2048, 4096, 13),
            0x1030 => rates(256, 512, 6),
            0x1100 => rates(512, 512, 8),
            _ => rates(1024, 2048, 7),
        };
        Self {
            name,
            wave: 64,
            shared_per_block: shared,
            shared_per_sm: shared,
            // gfx908 has as many again, but only for the accumulators of matrix instructions.
            registers_per_sm: if isa == 0x908 { 64 * KIB } else { 128 * KIB },
            threads_per_sm: 2048,
            rates,
            paired_tile_bytes: match isa {
                // RDNA 3 wants its operands in both halves of a wave, which takes twice the registers.
                0x1100 => 0,
                0x1200 => 3 * KIB,
                _ => usize::MAX,
            },
            hides_shared_loads: false,
            matrix_cores: true,
            flushes_f16: isa == 0x90a,
            fp8: matches!(isa, 0x942 | 0x950 | 0x1200),
            mxfp4: isa == 0x950,
            nvfp4: false,
            prefers_int8: rates.favour_int8(),
            async_copies: false,
            pdl: false,
            tma: false,
            clusters: false,
            wgmma: false,
            typical_sms,
            family: Family::Cdna,
            isa,
            stand_in: None,
        }
    }

    const fn rdna(name: &'static str, isa: u32, typical_sms: u32) -> Self {
        let cdna = Self::cdna(name, isa, 64 * KIB, typical_sms);
        let matrix_cores = isa >= 0x1100;
        let registers_per_sm = if isa >= 0x1100 { 192 * KIB } else { 128 * KIB };
        Self {
            wave: 32,
            shared_per_sm: 128 * KIB,
            registers_per_sm,
            hides_shared_loads: matrix_cores,
            matrix_cores,
            family: Family::Rdna,
            ..cdna
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nvidia_gpus_map_to_rows() {
        assert_eq!(Arch::of_nvidia_gpu(90, 0), Arch::named("SM_90A").ok());
        assert_eq!(Arch::of_nvidia_gpu(90, 0), Arch::named("sm_90").ok());
        assert_eq!(Arch::of_nvidia_gpu(52, 96 * KIB), None);
        let newer = Arch::of_nvidia_gpu(121, 100 * KIB).unwrap();
        assert_eq!((newer.name, newer.shared_per_block, newer.wgmma), ("sm_121", 99 * KIB, false));
    }

    #[test]
    fn a_gpu_stands_in_only_for_what_it_can_run() {
        let stand_in = |own, other| Arch::named(own).unwrap().standing_in_for(Arch::named(other).unwrap());
        let ampere = stand_in("sm_90a", "sm_86").unwrap();
        assert_eq!((ampere.name, ampere.target().name), ("sm_86", "sm_90a"));
        assert_eq!((ampere.shared_per_block, ampere.threads_per_sm), (99 * KIB, 1536));
        assert!(!ampere.pdl && !ampere.fp8 && !ampere.uses_sm90_instructions());
        assert!(!stand_in("sm_90a", "sm_61").unwrap().needs_cuda_12());
        assert!(ampere.prefers_int8 && !stand_in("sm_90a", "sm_80").unwrap().prefers_int8);
        assert!(stand_in("sm_90a", "sm_120").is_some_and(|blackwell| blackwell.tma && !blackwell.mxfp4));
        assert!(stand_in("sm_80", "sm_86").is_some());
        for (own, other) in [("sm_86", "sm_80"), ("sm_86", "sm_89"), ("sm_89", "sm_120"), ("sm_100", "sm_90a")] {
            assert_eq!(stand_in(own, other), None, "{own} as {other}");
        }
        assert_eq!(stand_in("sm_90a", "gfx1030"), None);
    }

    #[test]
    fn int8_pays_where_it_is_four_times_as_fast() {
        let names = Vec::from_iter(Arch::ALL.iter().filter(|arch| arch.prefers_int8).map(|arch| arch.name));
        assert_eq!(names, ["sm_61", "sm_70", "sm_75", "sm_86", "sm_89", "sm_120"]);
    }

    #[test]
    fn amd_gpus_map_to_rows() {
        assert_eq!(Arch::of_amd_gpu("gfx90a"), Arch::named("gfx90a").ok());
        for (target, isa) in [("gfx1036", 0x1030), ("gfx1103", 0x1100), ("gfx1150", 0x1100), ("gfx1200", 0x1200)] {
            assert_eq!(Arch::of_amd_gpu(target).map(|arch| (arch.name, arch.isa)), Some((target, isa)));
        }
        let registers = |target| Arch::of_amd_gpu(target).unwrap().registers_per_sm;
        assert_eq!([registers("gfx1101"), 3 * registers("gfx1103") / 2], [registers("gfx1100"); 2]);
        for target in ["gfx906", "gfx90c", "gfx1010", "gfx1250", "gfx11", "", "gfx110é"] {
            assert_eq!(Arch::of_amd_gpu(target), None);
        }
    }
}
