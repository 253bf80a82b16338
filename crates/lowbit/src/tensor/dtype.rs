//! Element types.

use std::fmt;
use std::str::FromStr;

use half::{bf16, f16};

use super::codec::BLOCK;
use crate::{Error, Result};

/// The type of a tensor's elements. It displays in lower case and parses in any.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// IEEE binary32.
    F32,
    /// IEEE binary16.
    F16,
    /// The top half of a binary32.
    Bf16,
    /// Token ids, positions and other indices.
    U32,
    /// Boolean masks, and bytes.
    U8,
    /// OCP's E4M3, which is rounded to nearest even and stops at ±448. An infinity becomes NaN.
    Fp8,
    /// For caches: an element is one block of [`Format::Q8_0`](crate::Format::Q8_0), so heads of `d` values have a
    /// last dimension of `d / 32`.
    Q8_0,
    /// For caches: like `Q8_0`, with blocks of [`Format::Q4_0`](crate::Format::Q4_0).
    Q4_0,
    /// IEEE binary64.
    F64,
    /// Signed integers of 16 bits.
    I16,
    /// Signed integers of 32 bits.
    I32,
    /// Signed integers of 64 bits.
    I64,
}

impl DType {
    pub(crate) const FLOATS: [Self; 3] = [Self::F32, Self::F16, Self::Bf16];
    /// In the order of `Row::Type` in device code.
    pub(crate) const ALL: [Self; 12] = {
        use DType::*;
        [F32, F16, Bf16, U32, U8, Fp8, Q8_0, Q4_0, F64, I16, I32, I64]
    };

    /// The bytes of one element.
    pub const fn size(self) -> usize {
        match self {
            Self::F64 | Self::I64 => 8,
            Self::F32 | Self::U32 | Self::I32 => 4,
            Self::F16 | Self::Bf16 | Self::I16 => 2,
            Self::U8 | Self::Fp8 => 1,
            Self::Q8_0 => 2 + BLOCK,
            Self::Q4_0 => 2 + BLOCK / 2,
        }
    }

    /// The values in one element.
    pub const fn block_len(self) -> usize {
        if matches!(self, Self::Q8_0 | Self::Q4_0) { BLOCK } else { 1 }
    }

    /// The name in lower case. Device code calls the type the same.
    pub const fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
            Self::U32 => "u32",
            Self::U8 => "u8",
            Self::Fp8 => "fp8",
            Self::Q8_0 => "q8_0",
            Self::Q4_0 => "q4_0",
            Self::F64 => "f64",
            Self::I16 => "i16",
            Self::I32 => "i32",
            Self::I64 => "i64",
        }
    }

    /// Whether it is one of the types that activations have.
    pub(crate) fn is_float(self) -> bool {
        Self::FLOATS.contains(&self)
    }

    /// Whether its values are whole numbers.
    pub fn is_integer(self) -> bool {
        matches!(self, Self::U8 | Self::U32 | Self::I16 | Self::I32 | Self::I64)
    }

    /// Its `Row::Type` in device code.
    pub(crate) fn code(self) -> u32 {
        Self::ALL.iter().position(|&dtype| dtype == self).expect("all types are listed") as u32
    }

    /// Whether `from_f32` and `to_f32_vec` serve it.
    pub(super) fn fits_f32(self) -> bool {
        !matches!(self, Self::F64 | Self::U32 | Self::I32 | Self::I64)
    }

    /// Whether it is one of the types in which a cache is encoded.
    pub(crate) fn is_encoded(self) -> bool {
        matches!(self, Self::Fp8 | Self::Q8_0 | Self::Q4_0)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for DType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let known = Self::ALL.into_iter().find(|d| d.name().eq_ignore_ascii_case(name.trim()));
        known.ok_or_else(|| Error::UnknownName {
            what: "type",
            name: name.into(),
            expected: "f64, f32, f16, bf16, fp8, u8, u32, i16, i32, i64, q8_0 or q4_0",
        })
    }
}

#[doc(hidden)]
impl From<DType> for lowbit_gpu::Param {
    fn from(dtype: DType) -> Self {
        Self::Name(dtype.name())
    }
}

/// A Rust type that a tensor can hold.
pub trait Element: bytemuck::Pod + Send + Sync + sealed::Sealed {
    /// The tensor's type.
    const DTYPE: DType;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*) => {$(
        impl sealed::Sealed for $rust {}
        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}
elements!(f64 => F64, f32 => F32, f16 => F16, bf16 => Bf16, u8 => U8, u32 => U32, i16 => I16, i32 => I32, i64 => I64);

/// The element types that arithmetic takes through f32.
pub(crate) trait Float: Element {
    fn to_f32(self) -> f32;
    /// Rounds to nearest even.
    fn from_f32(value: f32) -> Self;
}

macro_rules! floats {
    ($($rust:ty: $from:expr),*) => {$(
        impl Float for $rust {
            #[inline]
            fn to_f32(self) -> f32 {
                self.into()
            }
            #[inline]
            fn from_f32(value: f32) -> Self {
                $from(value)
            }
        }
    )*};
}
floats!(f32: f32::from, f16: f16::from_f32, bf16: bf16::from_f32);

/// Evaluates the body with `$T` standing for the Rust type of a float `DType`, which the caller has checked.
macro_rules! with_float {
    ($dtype:expr, $T:ident => $body:expr) => {
        match $dtype {
            $crate::DType::F32 => {
                type $T = f32;
                $body
            }
            $crate::DType::F16 => {
                type $T = half::f16;
                $body
            }
            $crate::DType::Bf16 => {
                type $T = half::bf16;
                $body
            }
            other => unreachable!("{other} is no float"),
        }
    };
}
pub(crate) use with_float;
