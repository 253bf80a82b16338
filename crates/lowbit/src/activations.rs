//! The kinds of number that a matmul's activations can be rounded to.

use std::fmt;
use std::str::FromStr;

use crate::{DeviceKind, Error, Format, Result, Stream};

/// What the activations are rounded to before they meet the weight. Accumulators are exact integers or f32.
///
/// All but `Native` need a weight in a block format. The kinds from `Int8Group` to `Mxfp4` are coarser, and are for
/// models that were made for them: their error is under 5e-3 against a reference that rounds the same way.
///
/// It displays in lower case, as `int8_group`, and parses in any.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Activations {
    /// `Int8` on the CPU for any block format but `fp8`, and otherwise `Native`.
    #[default]
    Auto,
    /// Floats of at least 16 bits, for a relative error under 5e-3. An f32 weight times f32 activations stays in f32.
    Native,
    /// 8-bit integers with a scale for each 32, for a relative error under 1.2e-2. A weight in `fp8` does not take them.
    Int8,
    /// 8-bit integers with a scale for each 128.
    Int8Group,
    /// 8-bit integers with a scale for each token. The values are rounded to bf16 first.
    Int8Token,
    /// E4M3 with a scale for each 128.
    Fp8,
    /// E4M3 with a scale for each token. The values are rounded to bf16 first. On Hopper it is the fastest kind for
    /// many tokens by a weight in int4, or in a checkpoint's fp8.
    Fp8Token,
    /// E2M1 with a power of two for each 32, chosen by [`ScaleRule::Rounded`](crate::ScaleRule::Rounded).
    Mxfp4,
    /// For long prompts on Hopper. The activations and a copy of the weight go through a Hadamard transform of width 64,
    /// and become 8-bit integers with a scale for each row. The relative error is under 2e-2.
    ///
    /// That takes at least 768 tokens, a K that is a multiple of 64 up to 32,768, and no experts, rotation or exact weights.
    /// Any other call, and any other device, does as for `Auto`. The copy takes a byte for each of the weight's values, in
    /// the stream's scratch memory.
    Int8Hadamard,
}

const NAMES: [(Activations, &str); 9] = [
    (Activations::Auto, "auto"),
    (Activations::Native, "native"),
    (Activations::Int8, "int8"),
    (Activations::Int8Group, "int8_group"),
    (Activations::Int8Token, "int8_token"),
    (Activations::Fp8, "fp8"),
    (Activations::Fp8Token, "fp8_token"),
    (Activations::Mxfp4, "mxfp4"),
    (Activations::Int8Hadamard, "int8_hadamard"),
];

impl Activations {
    /// What `Auto` stands for.
    pub(crate) fn resolve(self, stream: &Stream, format: Format) -> Self {
        let is_cpu = stream.device().kind() == DeviceKind::Cpu;
        match self {
            Self::Int8Hadamard if is_cpu => Self::Auto.resolve(stream, format),
            Self::Auto if is_cpu && format.has_integer_codes() => Self::Int8,
            Self::Auto => Self::Native,
            chosen => chosen,
        }
    }
}

impl fmt::Display for Activations {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(NAMES[*self as usize].1)
    }
}

impl FromStr for Activations {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let known = NAMES.into_iter().find(|(_, known)| known.eq_ignore_ascii_case(name));
        known.map(|(kind, _)| kind).ok_or_else(|| Error::UnknownName {
            what: "activations",
            name: name.into(),
            expected: "auto, native, int8, int8_group, int8_token, fp8, fp8_token, mxfp4 or int8_hadamard",
        })
    }
}
