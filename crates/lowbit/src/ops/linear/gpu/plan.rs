//! What a call launches, as a pure function of its shapes and the architecture. heuristics/ has the reasons.

use arrayvec::ArrayVec;
use lowbit_gpu::Param;

use super::tiling::{GemvTiling, PortableTiling, StreamK, WgmmaTiling};
use super::{Problem, Tiling, heuristics, requantize};
use crate::ops::linear::Each;
use crate::ops::linear::operand::Operand;

/// The plan for up to three matmuls of one input, which multiply in the same arithmetic.
#[derive(Debug, PartialEq)]
pub(crate) struct Plan {
    pub launches: Launches,
    /// Whether the main loops should round the activations themselves, if that is all the prologue would do.
    pub encodes_in_loop: bool,
    /// Whether its one launch can also be the RMSNorm that makes the activations.
    pub can_fold_norm: bool,
    /// The scratch memory for the partial results of stream-K.
    pub partial_bytes: usize,
    /// The scratch memory for the largest requantized weight.
    pub requantized_bytes: usize,
}

#[derive(Debug, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "an eager call is short enough for an allocation to show")]
pub(crate) enum Launches {
    /// One for each part.
    Separate(Each<Launch>),
    /// One, in which each part has a run of so many work tiles.
    Merged(Launch, Each<usize>),
    /// One, in which a block takes a work tile of a gate and then the same of an up projection.
    Paired(Launch),
}

/// One run of a main loop.
#[derive(Debug, PartialEq)]
pub(crate) struct Launch {
    pub tiling: Tiling,
    pub blocks: usize,
    pub stream_k: Option<StreamK>,
    /// The kernel's last template arguments: those of its tiling and its shared memory.
    pub params: ArrayVec<Param, 8>,
}

impl Plan {
    /// A tiling that is `forced` serves all the parts, if one launch can. Otherwise a part takes the one that is
    /// `preferred` for its index, or else the heuristics'.
    pub fn new(parts: &[Problem], forced: Option<Tiling>, preferred: impl Fn(usize) -> Option<Tiling>) -> Self {
        let launches = Launches::shared(parts, forced).unwrap_or_else(|| {
            let tiling = |index, part: &Problem| preferred(index).unwrap_or_else(|| part.choose());
            let separate = parts.iter().enumerate().map(|(index, part)| Launch::new(part, tiling(index, part)));
            Launches::Separate(separate.collect())
        });

        let all_row_tiles = parts.iter().map(|part| part.row_tiles).sum();
        let mut encodes_in_loop = true;
        let mut partial_bytes = 0;
        for (index, part) in parts.iter().enumerate() {
            let launch = launches.of_part(index);
            // The one prologue that it saves would have served them all.
            encodes_in_loop &= Problem { row_tiles: all_row_tiles, ..*part }.encodes_in_loop(launch.tiling);
            partial_bytes = partial_bytes.max(launch.stream_k.map_or(0, |stream_k| stream_k.partial_bytes));
        }
        let can_fold_norm = matches!(parts, [only] if only.can_fold_norm(launches.of_part(0).tiling));
        let requantized = parts.iter().filter(|part| part.operand == Operand::HadamardInt8);
        let requantized_bytes = requantized.map(requantize::bytes).max().unwrap_or(0);
        Self { launches, encodes_in_loop, can_fold_norm, partial_bytes, requantized_bytes }
    }
}

impl Launches {
    /// One launch for all the parts, where that pays.
    fn shared(parts: &[Problem], forced: Option<Tiling>) -> Option<Self> {
        if parts.len() == 1 {
            return None;
        }
        let tiling = forced.unwrap_or_else(|| heuristics::choose_for_all(parts));
        let (work_tiles, cluster) = match tiling {
            Tiling::GemmPortable(tiling) if tiling.streams > 0 => return None,
            Tiling::GemmPortable(tiling) => (parts.iter().map(|part| part.portable_blocks(tiling)).collect(), 1),
            Tiling::GemvTma(tiling) => (heuristics::work_tiles_of_each(parts, tiling), tiling.cluster),
            // These fill the GPU with each part alone.
            Tiling::SplitK { .. } | Tiling::GemmWgmma(_) => return None,
        };
        let whole = Problem::joined(parts);
        let launch = Launch::new(&whole, tiling);
        if whole.times_gate {
            return Some(Self::Paired(launch));
        }
        let blocks = work_tiles.iter().sum::<usize>() * cluster;
        Some(Self::Merged(Launch { blocks, ..launch }, work_tiles))
    }

    fn of_part(&self, index: usize) -> &Launch {
        match self {
            Self::Separate(launches) => &launches[index],
            Self::Merged(launch, _) | Self::Paired(launch) => launch,
        }
    }
}

impl Launch {
    pub fn new(problem: &Problem, tiling: Tiling) -> Self {
        let mut params = ArrayVec::new();
        let stream_k = problem.stream_k(tiling);
        let mut portable = |portable @ PortableTiling { tokens, tiles, row_waves, k_split, .. }| {
            let feed = problem.portable_feed(portable);
            params.extend([tokens, tiles, row_waves, k_split, feed.chunks, feed.stages].map(Param::from));
            stream_k.map_or(problem.portable_blocks(portable), |dealt| dealt.whole_tiles + dealt.sharing_blocks)
        };
        let blocks = match tiling {
            Tiling::GemmPortable(tiling) => portable(tiling),
            Tiling::SplitK { .. } => portable(PortableTiling::SLICE),
            Tiling::GemvTma(gemv @ GemvTiling { tokens, tiles, row_waves, k_split, cluster, stages }) => {
                params.extend([tokens, tiles, row_waves, k_split, cluster].map(Param::from));
                params.extend([stages.weights, stages.activations, problem.codebook_copies()].map(Param::from));
                problem.gemv_blocks(gemv)
            }
            Tiling::GemmWgmma(wgmma @ WgmmaTiling { tokens, warpgroups, cluster }) => {
                let stages = problem.wgmma_stages(wgmma);
                params.extend([tokens, warpgroups, cluster, problem.token_sharers(wgmma)].map(Param::from));
                params.push(if problem.stores_by_tma(wgmma) { "Exit::TMA" } else { "Exit::DIRECT" }.into());
                params.extend([stages.weights, stages.activations].map(Param::from));
                problem.wgmma_blocks(wgmma)
            }
        };
        Self { tiling, blocks, stream_k, params }
    }
}

#[cfg(test)]
mod tests {
    use lowbit_gpu::Arch;

    use super::*;
    use crate::weight::gpu::TileLayout;
    use crate::{Activations, DType, Format};

    fn problem(arch: &str, sms: usize, format: Format, activations: Activations, shape: [usize; 3]) -> Problem {
        let arch = Arch::named(arch).unwrap();
        let operand = Operand::choose(arch, format, DType::Bf16, activations, false, shape[0]);
        Problem::of_shape(arch, sms, TileLayout::of(format).unwrap(), shape, operand)
    }

    fn on_h100(format: Format, shape: [usize; 3]) -> Problem {
        problem("sm_90a", 132, format, Activations::Native, shape)
    }

    fn plan(parts: &[Problem]) -> Plan {
        Plan::new(parts, None, |_| None)
    }

    #[test]
    fn an_h100_takes_gemv_for_a_few_tokens_and_wgmma_for_many() {
        let tiling = |m| plan(&[on_h100(Format::Q4K, [m, 14336, 4096])]).launches.of_part(0).tiling;
        for m in [1, 8, 24] {
            assert!(matches!(tiling(m), Tiling::GemvTma(gemv) if gemv.tokens == m), "{m}");
        }
        for m in [25, 512] {
            assert!(matches!(tiling(m), Tiling::GemmWgmma(_)), "{m}");
        }
    }

    #[test]
    fn an_h100_multiplies_the_codes_of_int8_only_for_a_few_tokens() {
        let of = |arch, m| problem(arch, 132, Format::Q4K, Activations::Int8, [m, 14336, 4096]);
        assert!(of("sm_90a", 16).operand == Operand::Int8 && of("sm_80", 17).operand == Operand::Int8);
        assert!(matches!(of("sm_90a", 512).choose(), Tiling::GemmWgmma(_)));
    }

    #[test]
    fn gemv_gives_every_sm_the_same_number_of_blocks() {
        for n in [4096, 6144, 14336, 128_256] {
            assert_eq!(plan(&[on_h100(Format::Q4K, [1, n, 4096])]).launches.of_part(0).blocks % 132, 0, "{n}");
        }
    }

    #[test]
    fn portable_tilings_follow_the_rates_and_the_shape() {
        let tiling =
            |arch, sms, shape| problem(arch, sms, Format::Q4K, Activations::Native, shape).choose().to_string();
        // An A100 multiplies fast enough that decoding each weight half as often pays for the registers.
        assert_eq!(tiling("sm_80", 108, [4096, 14336, 4096]), "portable-m128-t2x8-k1-s1");
        assert!(tiling("sm_86", 82, [4096, 14336, 4096]).starts_with("portable-m64-t2"));
        assert!(tiling("gfx1100", 48, [4096, 14336, 4096]).starts_with("portable-m128-t1"));
        // RDNA 4 could pair tiles by 64 tokens, which would decode each weight twice as often.
        assert!(tiling("gfx1201", 32, [512, 14336, 4096]).starts_with("portable-m128-t1"));
        // Few rows leave SMs idle unless a block splits K.
        assert_eq!(tiling("sm_86", 82, [1, 1024, 4096]), "portable-m1-t1x1-k8");
        assert_eq!(tiling("sm_86", 82, [8, 1024, 4096]), "portable-m8-t1x1-k8");
    }

    #[test]
    fn a_geforce_holds_two_whole_steps_of_int8() {
        for (format, tokens) in [(Format::Q4K, 128), (Format::Iq2Xxs, 128), (Format::Q6K, 64)] {
            let problem = problem("sm_86", 82, format, Activations::Int8, [4096, 14336, 4096]);
            let Tiling::GemmPortable(tiling) = problem.choose() else { panic!("{format} is not portable") };
            assert_eq!((tiling.tokens, tiling.tiles, problem.portable_feed(tiling).chunks), (tokens, 2, 4), "{format}");
        }
    }

    #[test]
    fn a_deep_dense_weight_of_few_rows_takes_stream_k() {
        for (arch, sms, m) in [("sm_86", 82, 1), ("sm_89", 128, 64), ("gfx90a", 104, 64)] {
            let plan = plan(&[problem(arch, sms, Format::Bf16, Activations::Native, [m, 32, 14336])]);
            let stream_k = plan.launches.of_part(0).stream_k.unwrap_or_else(|| panic!("{arch}: {plan:?}"));
            assert!(stream_k.sharing_blocks >= 4 * stream_k.shared_tiles, "{arch}: {plan:?}");
            assert_eq!(plan.partial_bytes, stream_k.partial_bytes);
        }
    }

    #[test]
    fn a_small_mxfp4_matmul_encodes_in_its_loop_and_a_large_one_does_not() {
        for (arch, sms) in [("sm_100", 148), ("gfx950", 256), ("gfx1201", 32)] {
            let of = |shape| plan(&[problem(arch, sms, Format::Mxfp4, Activations::Mxfp4, shape)]).encodes_in_loop;
            assert!(of([16, 2880, 512]) && !of([256, 3072, 1536]), "{arch}");
        }
    }

    #[test]
    fn only_a_small_gemv_of_one_token_folds_a_norm() {
        let folds = |shape| plan(&[on_h100(Format::Q4K, shape)]).can_fold_norm;
        assert!(folds([1, 257, 2048]) && folds([1, 128, 8192]));
        assert!(!folds([2, 128, 4096]) && !folds([1, 4096, 4096]) && !folds([1, 128, 14336]));
        assert!(!plan(&[problem("sm_86", 82, Format::Q4K, Activations::Native, [1, 128, 4096])]).can_fold_norm);
    }

    #[test]
    fn parts_of_two_formats_share_a_launch_until_wgmma_takes_over() {
        let parts = |m| [on_h100(Format::Q4K, [m, 5120, 4096]), on_h100(Format::Q6K, [m, 1024, 4096])];
        let Launches::Merged(launch, work_tiles) = plan(&parts(1)).launches else { panic!("they are apart") };
        assert!(launch.blocks == 132 && work_tiles[0] > work_tiles[1], "{launch:?} {work_tiles:?}");
        assert!(matches!(plan(&parts(64)).launches, Launches::Separate(_)));

        let gate = on_h100(Format::Q4K, [1, 14336, 4096]);
        assert!(matches!(plan(&[gate, Problem { times_gate: true, ..gate }]).launches, Launches::Paired(_)));
    }
}
