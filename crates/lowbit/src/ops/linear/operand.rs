//! The arithmetic that a main loop takes for a weight and a kind of activations. arithmetic.cuh has each.

use lowbit_gpu::{Arch, Param};

use super::prologue::by_token;
use crate::{Activations, DType, Format};

/// Up to so many tokens, e4m3 activations are multiplied as bf16 even where wgmma could take their codes. `GemvTma`
/// is as fast for them.
const MAX_TOKENS_AS_BF16: usize = 16;
/// Up to so many tokens, Hopper multiplies the codes of int8 activations, in `GemvTma`.
const MAX_TOKENS_AS_INT8: usize = 16;
/// From so many tokens on, int8's rate makes up for requantizing a weight.
pub(crate) const MIN_HADAMARD_TOKENS: usize = 768;
/// As in encoded.cuh.
const HADAMARD_WIDTH: usize = 64;
/// The sizes of `Int8Chunk` and of `Mxfp4Chunk` in encoded.cuh.
const INT8_CHUNK_BYTES: usize = 96;
const MXFP4_CHUNK_BYTES: usize = 144;
const CACHE_LINE_BYTES: usize = 128;

/// What the main loop multiplies in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Operand {
    /// The weight is rounded to this type, but for narrow codes by one token in `GemvTma`.
    Float(DType),
    /// The weight's codes meet activations of this type, and its scales meet the accumulators.
    Exact(DType),
    Int8,
    /// Codes of 8 bits whose scale is the same over each 64 columns.
    CoarseInt8,
    CoarseFp8,
    /// MXFP4 by MXFP4 or NVFP4, and the matrix instruction takes their scales.
    Mxfp4,
    /// wgmma takes the codes of int4 or fp8, and codes of e4m3 with a scale for each token.
    TokenFp8,
    /// wgmma takes int8 with a scale for each row, of the activations and of a requantized copy of the weight.
    HadamardInt8,
}

impl Operand {
    /// For `m` rows of activations.
    pub fn choose(arch: &Arch, format: Format, x: DType, activations: Activations, exact: bool, m: usize) -> Self {
        // ParoQuant's grids meet its codes as they are. The loops for wgmma take 16 bits, so there they meet the values.
        let takes_codes = matches!(format, Format::Int4 | Format::Int5 | Format::Mxfp4) && !arch.wgmma;
        let x = match activations {
            Activations::Auto | Activations::Native | Activations::Int8Hadamard => x,
            Activations::Int8 if !Self::widens_int8(arch, m) => return Self::Int8,
            Activations::Int8Group | Activations::Int8Token if takes_codes => return Self::CoarseInt8,
            Activations::Fp8 | Activations::Fp8Token if takes_codes && arch.fp8 => return Self::CoarseFp8,
            // A weight with a scale of 255, which the instruction would take for a NaN, is always exact.
            Activations::Mxfp4 if format == Format::Mxfp4 && arch.mxfp4 && !exact => return Self::Mxfp4,
            Activations::Mxfp4 if matches!(format, Format::Nvfp4 | Format::Nvfp4Scaled) && arch.nvfp4 && !exact => {
                return Self::Mxfp4;
            }
            _ => DType::Bf16,
        };
        // Only bf16 has f32's range.
        let narrow = if x == DType::F32 { DType::Bf16 } else { x };
        match (format, x) {
            (Format::F32, DType::F32) => Self::Float(DType::F32),
            (Format::Bf16, _) | (Format::F16, DType::F16) => Self::Float(narrow),
            _ if !exact => Self::Float(narrow),
            _ if format.is_dense() => Self::Float(DType::F32),
            _ => Self::Exact(narrow),
        }
    }

    /// Whether `m` rows of int8 activations meet a weight as their values in bf16. Scaling each 32 columns' dot products
    /// would take several times as long as wgmma does for those.
    pub fn widens_int8(arch: &Arch, m: usize) -> bool {
        arch.wgmma && m > MAX_TOKENS_AS_INT8
    }

    /// For a dense matmul of `m` tokens by `k` columns, where wgmma may take 8 bits. For e4m3 the weight must
    /// [fit](crate::weight::gpu::Packed::fits_e4m3), and for int8 it must have no rotation.
    pub fn for_dense(
        arch: &Arch,
        format: Format,
        (x, activations): (DType, Activations),
        exact: bool,
        [m, k]: [usize; 2],
    ) -> Self {
        let usual = Self::choose(arch, format, x, activations, exact, m);
        let has_e4m3_codes = matches!(format, Format::Int4 | Format::Fp8);
        let can_be_transformed = k.is_multiple_of(HADAMARD_WIDTH) && (1..=by_token::MAX_COLUMNS).contains(&k);
        match activations {
            _ if !arch.wgmma || !matches!(usual, Self::Float(_)) => usual,
            Activations::Fp8Token if has_e4m3_codes && m > MAX_TOKENS_AS_BF16 => Self::TokenFp8,
            Activations::Int8Hadamard if can_be_transformed && m >= MIN_HADAMARD_TOKENS => Self::HadamardInt8,
            _ => usual,
        }
    }

    /// Whether only `GemmWgmma` takes it. A prepared row is then its codes, and its scale.
    pub fn is_8_bit_wgmma(self) -> bool {
        matches!(self, Self::TokenFp8 | Self::HadamardInt8)
    }

    /// The type of the activations, unless they are encoded.
    pub fn float(self) -> Option<DType> {
        match self {
            Self::Float(dtype) | Self::Exact(dtype) => Some(dtype),
            Self::Int8 | Self::CoarseInt8 | Self::CoarseFp8 | Self::Mxfp4 | Self::TokenFp8 | Self::HadamardInt8 => None,
        }
    }

    /// The type of the activations or of their codes, in device code.
    pub fn element(self) -> Param {
        match self {
            Self::Float(dtype) | Self::Exact(dtype) => dtype.into(),
            Self::Int8 | Self::CoarseInt8 => "i8".into(),
            Self::CoarseFp8 => "e4m3".into(),
            Self::Mxfp4 => "e2m1".into(),
            Self::TokenFp8 => "TokenFp8".into(),
            Self::HadamardInt8 => "HadamardInt8".into(),
        }
    }

    /// The same arithmetic for a main loop that rounds activations of this type to MXFP4 or int8 itself, if there is one.
    pub fn encoding(self, x: DType) -> Option<Param> {
        Some(Param::from(match (x, self) {
            (DType::F16, Self::Float(DType::Bf16)) => "Encoding<f16, bf16>",
            (DType::Bf16, Self::Float(DType::Bf16)) => "Encoding<bf16, bf16>",
            (DType::F16, Self::Mxfp4) => "Encoding<f16, e2m1>",
            (DType::Bf16, Self::Mxfp4) => "Encoding<bf16, e2m1>",
            (DType::F16, Self::Int8) => "Encoding<f16, i8>",
            (DType::Bf16, Self::Int8) => "Encoding<bf16, i8>",
            _ => return None,
        }))
    }

    /// The columns of a chunk.
    pub fn chunk_depth(self) -> usize {
        if self == Self::Mxfp4 { 256 } else { 64 }
    }

    /// The bytes of a prepared row.
    pub fn row_bytes(self, columns: usize) -> usize {
        columns.next_multiple_of(self.chunk_depth()) / 64 * self.chunk_bytes()
    }

    /// The bytes of 64 columns.
    pub fn chunk_bytes(self) -> usize {
        match self {
            Self::Float(dtype) | Self::Exact(dtype) => 64 * dtype.size(),
            Self::Int8 | Self::CoarseInt8 | Self::CoarseFp8 => INT8_CHUNK_BYTES,
            Self::Mxfp4 => MXFP4_CHUNK_BYTES / 4,
            Self::TokenFp8 | Self::HadamardInt8 => 64,
        }
    }

    /// The bytes that follow a prepared row, for its scale. Rows that begin at a cache line are copied fastest.
    pub fn tail_bytes(self) -> usize {
        if self.is_8_bit_wgmma() { CACHE_LINE_BYTES } else { 0 }
    }
}

/// Saved tunings hold these names too.
impl From<Operand> for Param {
    fn from(operand: Operand) -> Self {
        match operand {
            Operand::Float(_) | Operand::Int8 | Operand::Mxfp4 | Operand::TokenFp8 | Operand::HadamardInt8 => {
                operand.element()
            }
            Operand::Exact(dtype) => Self::Applied("Exact", dtype.name()),
            Operand::CoarseInt8 => Self::Applied("Coarse", "i8"),
            Operand::CoarseFp8 => Self::Applied("Coarse", "e4m3"),
        }
    }
}
