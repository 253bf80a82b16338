//! Which format each tensor gets. The mixes are llama.cpp's, so a name means the same size here as there.

use std::fmt;
use std::str::FromStr;

use lowbit_formats::Format::{self, *};
use lowbit_formats::paro;

use self::When::*;
use crate::Error;
use crate::config::Scheme;
use crate::schema::Role::{self, *};
use crate::schema::Slot;
use crate::spec::{FfnSpec, ModelSpec};

/// What a recipe knows of a tensor.
#[derive(Clone, Copy, Debug)]
pub struct Placement<'a> {
    /// What it is for.
    pub role: Role,
    /// The layer that it is in.
    pub layer: Option<usize>,
    /// `[N, K]`, or `[experts, N, K]`.
    pub shape: &'a [usize],
    /// The model that it is in.
    pub model: Proportions,
}

impl<'a> Placement<'a> {
    pub(crate) fn of(slot: &'a Slot, spec: &ModelSpec) -> Self {
        let layer = &spec.layers[slot.layer.unwrap_or(0)];
        let attention = layer.mixer.attention().or(spec.attentions().next());
        let model = Proportions {
            layers: spec.layers.len(),
            query_heads_per_kv_head: attention.map_or(1, |attention| attention.heads / attention.kv_heads),
            experts: if let FfnSpec::Moe(moe) = layer.ffn { moe.experts } else { 0 },
        };
        Self { role: slot.role, layer: slot.layer, shape: &slot.shape, model }
    }
}

/// What a recipe knows of a model.
#[derive(Clone, Copy, Debug)]
pub struct Proportions {
    /// How many layers there are.
    pub layers: usize,
    /// The size of a GQA group.
    pub query_heads_per_kv_head: usize,
    /// The experts in a layer; zero in a dense model.
    pub experts: usize,
}

/// A recipe's choice for a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Formats {
    /// What the recipe asks for.
    pub wanted: Format,
    /// That, or a fallback if the rows are no whole number of its blocks.
    pub used: Format,
}

/// The tensors, layers or models in which a rule holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum When {
    Always,
    FirstLayers(usize),
    /// The first `1 / n` of the layers.
    FirstPart(usize),
    /// All but the first and last eighth of the layers.
    Middle,
    /// The first and last eighth of the layers, and every third between them.
    Sensitive,
    /// Four or more query heads share a value head, so the values are a small part of the model.
    SharedValues,
    /// The model has four or more experts, which also makes its values a small part.
    ManyExperts,
    /// The tensor is a stack of experts.
    Stacked,
}

impl When {
    fn holds(self, tensor: &Placement) -> bool {
        let Proportions { layers, query_heads_per_kv_head, experts } = tensor.model;
        let layer = tensor.layer.unwrap_or(0);
        let eighth = layers / 8;
        match self {
            Always => true,
            FirstLayers(count) => layer < count,
            FirstPart(n) => layer < layers / n,
            Middle => (eighth..7 * layers / 8).contains(&layer),
            Sensitive => !Middle.holds(tensor) || (layer - eighth) % 3 == 2,
            SharedValues => query_heads_per_kv_head >= 4,
            ManyExperts => experts >= 4,
            Stacked => tensor.shape.len() == 3,
        }
    }
}

type Rule = (Role, When, Format);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Mix {
    name: &'static str,
    /// GGUF's `general.file_type`.
    file_type: Option<u32>,
    base: Format,
    output: Format,
    /// The first that holds wins.
    rules: &'static [Rule],
}

const fn mix(name: &'static str, file_type: u32, base: Format, output: Format, rules: &'static [Rule]) -> Mix {
    Mix { name, file_type: Some(file_type), base, output, rules }
}

#[rustfmt::skip]
const MIXES: &[Mix] = &[
    mix("f32",      0, F32,    F32,  &[]),
    mix("f16",      1, F16,    F16,  &[]),
    mix("bf16",    32, Bf16,   Bf16, &[]),
    mix("q8_0",     7, Q8_0,   Q8_0, &[]),
    mix("q4_0",     2, Q4_0,   Q6K,  &[]),
    mix("q4_1",     3, Q4_1,   Q6K,  &[]),
    mix("q5_0",     8, Q5_0,   Q6K,  &[]),
    mix("q5_1",     9, Q5_1,   Q6K,  &[]),
    mix("q6_k",    18, Q6K,    Q6K,  &[]),
    mix("q5_k_m",  17, Q5K,    Q6K,  &[(Value, Sensitive, Q6K), (Down, Sensitive, Q6K)]),
    mix("q5_k_s",  16, Q5K,    Q6K,  &[]),
    mix("q4_k_m",  15, Q4K,    Q6K,  &[(Value, Sensitive, Q6K), (Down, Sensitive, Q6K)]),
    mix("q4_k_s",  14, Q4K,    Q6K,  &[(Value, FirstLayers(4), Q5K), (Down, FirstPart(8), Q5K)]),
    mix("q3_k_l",  13, Q3K,    Q6K,  &[(Value, Always, Q5K), (Down, Always, Q5K), (AttentionOutput, Always, Q5K)]),
    mix("q3_k_m",  12, Q3K,    Q6K,  &[(Value, FirstLayers(2), Q5K), (Value, Always, Q4K), (Down, FirstPart(16), Q5K),
                                       (Down, Always, Q4K), (AttentionOutput, Always, Q4K)]),
    mix("q3_k_s",  11, Q3K,    Q6K,  &[]),
    mix("q2_k",    10, Q2K,    Q6K,  &[(Value, SharedValues, Q4K), (Value, Always, Q3K), (Down, Always, Q3K),
                                       (AttentionOutput, Always, Q3K)]),
    mix("q2_k_s",  21, Q2K,    Q6K,  &[(Value, SharedValues, Q4K), (Down, FirstPart(8), Q4K)]),
    mix("iq4_nl",  25, Iq4Nl,  Q6K,  &[(Value, SharedValues, Q5K), (Down, FirstPart(8), Q5K)]),
    mix("iq4_xs",  30, Iq4Xs,  Q6K,  &[(Value, SharedValues, Q5K), (Down, FirstPart(8), Q5K)]),
    mix("iq3_m",   27, Iq3S,   Q6K,  &[(Value, Always, Q4K), (Down, FirstPart(8), Q4K),
                                       (AttentionOutput, Always, Q4K)]),
    mix("iq3_s",   26, Iq3S,   Q6K,  &[(Value, SharedValues, Q4K)]),
    mix("iq3_xs",  22, Iq3S,   Q6K,  &[(Value, SharedValues, Q4K), (QueryOrKey, Always, Iq3Xxs),
                                       (GateOrUp, Middle, Iq3Xxs)]),
    mix("iq3_xxs", 23, Iq3Xxs, Q5K,  &[(Value, SharedValues, Q4K), (QueryOrKey, Always, Iq2S),
                                       (AttentionOutput, Always, Iq3S), (Embedding, Always, Iq3S)]),
    mix("iq2_m",   29, Iq2S,   Q5K,  ABOVE_TWO_BITS),
    mix("iq2_s",   28, Iq2Xs,  Q5K,  ABOVE_TWO_BITS),
    mix("iq2_xs",  20, Iq2Xs,  Q5K,  TWO_BITS),
    mix("iq2_xxs", 19, Iq2Xxs, Q5K,  TWO_BITS),
    mix("iq1_m",   31, Iq1M,   Q5K,  BELOW_TWO_BITS),
    mix("iq1_s",   24, Iq1S,   Q5K,  BELOW_TWO_BITS),
    mix("tq1_0",   36, Tq1_0,  Q6K,  &[(Embedding, Always, Q4K)]),
    mix("tq2_0",   37, Tq2_0,  Q6K,  &[(Embedding, Always, Q4K)]),
    mix("nvfp4",   39, Nvfp4,  Q6K,  &[(Embedding, Always, Q4K)]),
    mix("q1_0",    40, Q1_0,   Q6K,  &[]),
    mix("q2_0",    41, Q2_0,   Q6K,  &[]),
    mix("mxfp4_moe", 38, Q8_0, Q8_0, &[(GateOrUp, Stacked, Mxfp4), (Down, Stacked, Mxfp4)]),
];

/// Formats whose names stand for a mix, as in `llama-quantize`.
const ALIASES: [(&str, &str); 3] = [("q3_k", "q3_k_m"), ("q4_k", "q4_k_m"), ("q5_k", "q5_k_m")];

const ABOVE_TWO_BITS: &[Rule] = &[
    (Value, SharedValues, Q4K),
    (Value, ManyExperts, Q4K),
    (Value, Always, Iq3S),
    (Down, FirstPart(8), Iq3S),
    (AttentionOutput, Always, Iq3S),
    (Embedding, Always, Iq3S),
];
const TWO_BITS: &[Rule] = BELOW_TWO_BITS.split_at(5).0;
const BELOW_TWO_BITS: &[Rule] = &[
    (Value, SharedValues, Q4K),
    (Value, ManyExperts, Q4K),
    (Value, Always, Q2K),
    (Down, FirstPart(8), Q2K),
    (Embedding, Always, Q2K),
    (AttentionOutput, Always, Iq2Xxs),
];

/// The recipes whose result is a folder. Only the layers' matrices are quantized.
const SCHEMES: [(&str, Scheme); 4] = [
    ("int4", Scheme { format: Int4, rounds: None }),
    ("paro4", Scheme { format: Int4, rounds: Some(paro::MAX_ROUNDS) }),
    ("paro5", Scheme { format: Int5, rounds: Some(paro::MAX_ROUNDS) }),
    ("paro_mxfp4", Scheme { format: Mxfp4, rounds: Some(paro::MAX_ROUNDS) }),
];

/// A choice of format for every tensor of a model. Norms, biases and routers always stay f32.
///
/// It is parsed from the name of a mix, such as `q4_k_m` or `paro4`, or else from that of a format. `q4_k`
/// stands for `q4_k_m`, as in llama.cpp, and no name gives the output matrix a coarse format: only
/// [`uniform`](Self::uniform) does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Recipe(Kind);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Uniform(Format),
    Mixed(Mix),
    Folder(&'static str, Scheme),
}

impl Recipe {
    /// Every matrix in one format, even where a mix has the format's name.
    pub fn uniform(format: Format) -> Self {
        Self(Kind::Uniform(format))
    }

    /// The mix for a format that llama.cpp has none for: the output matrix is in `q6_k`, unless the format is finer.
    fn with_fine_output(base: Format) -> Self {
        let is_coarser = base.block_bytes() * Q6K.block_len() < Q6K.block_bytes() * base.block_len();
        let output = if is_coarser { Q6K } else { base };
        Self(Kind::Mixed(Mix { name: base.name(), file_type: None, base, output, rules: &[] }))
    }

    /// `q8_0`: it leaves dense just what every mix does.
    pub(crate) fn finest_mix() -> Self {
        Self(Kind::Mixed(*MIXES.iter().find(|mix| mix.name == "q8_0").expect("there is such a mix")))
    }

    /// Whether [`quantize`](crate::quantize()) writes an AWQ or ParoQuant folder for it, and not a GGUF file.
    pub fn makes_a_folder(self) -> bool {
        self.scheme().is_some()
    }

    pub(crate) fn is_uniform(self) -> bool {
        matches!(self.0, Kind::Uniform(_))
    }

    pub(crate) fn is_mix(self) -> bool {
        matches!(self.0, Kind::Mixed(_))
    }

    pub(crate) fn scheme(self) -> Option<Scheme> {
        if let Kind::Folder(_, scheme) = self.0 { Some(scheme) } else { None }
    }

    /// Whether the tensor gets a rotation.
    pub(crate) fn rotates(self, slot: &Slot, spec: &ModelSpec) -> bool {
        self.scheme().is_some_and(|scheme| scheme.rounds.is_some()) && !self.format(slot, spec).is_dense()
    }

    /// GGUF's `general.file_type`: for one format, that of the nearest mix.
    pub(crate) fn file_type(self) -> Option<u32> {
        match self.0 {
            Kind::Mixed(mix) => mix.file_type,
            Kind::Folder(..) => None,
            Kind::Uniform(format) => {
                MIXES.iter().filter(|mix| mix.base == format).min_by_key(|mix| mix.rules.len())?.file_type
            }
        }
    }

    /// Whether it has under three bits a weight, at which a model is ruined without an importance matrix.
    pub fn needs_imatrix(self) -> bool {
        let base = match self.0 {
            Kind::Uniform(format) => format,
            Kind::Mixed(mix) => mix.base,
            Kind::Folder(_, scheme) => scheme.format,
        };
        8 * base.block_bytes() < 3 * base.block_len()
    }

    /// The format that it asks for in a tensor, and the one that the tensor can have.
    #[doc(hidden)]
    pub fn formats(self, tensor: &Placement) -> Formats {
        let wanted = self.wanted(tensor);
        Formats { wanted, used: self.fitted(wanted, tensor) }
    }

    /// The format that the tensor gets.
    pub(crate) fn format(self, slot: &Slot, spec: &ModelSpec) -> Format {
        self.formats(&Placement::of(slot, spec)).used
    }

    fn wanted(self, tensor: &Placement) -> Format {
        match (self.0, tensor.role) {
            (_, Vector | Router) | (Kind::Mixed(_), Positions) => F32,
            (Kind::Uniform(format), _) => format,
            (Kind::Folder(..), Embedding | Positions | Output | LayerEmbeddingProjection) => F16,
            (Kind::Mixed(mix), LayerEmbeddingProjection) if !mix.base.is_dense() => F16,
            (Kind::Folder(_, scheme), _) => scheme.format,
            (Kind::Mixed(mix), Output) => mix.output,
            (Kind::Mixed(mix), role) => {
                let applies = |&&(of, when, _): &&Rule| of == role && when.holds(tensor);
                mix.rules.iter().find(applies).map_or(mix.base, |&(.., format)| format)
            }
        }
    }

    /// `wanted`, or if its block does not divide a row, a format at least as fine.
    fn fitted(self, wanted: Format, tensor: &Placement) -> Format {
        if self.makes_a_folder() && !wanted.is_dense() {
            let fits =
                tensor.shape.last_chunk().is_some_and(|&matrix| paro::weight_tensors("", wanted, matrix).is_ok());
            return if fits { wanted } else { F16 };
        }
        let with_small_blocks = match wanted {
            _ if tensor.role == Output && self.is_mix() => Q8_0,
            Q6K | Fp8 => Q8_0,
            Q5K => Q5_1,
            Q4K => Q5_0,
            _ if wanted.name().starts_with("iq") => Iq4Nl,
            _ => Q4_0,
        };
        let row = tensor.shape.last().copied().unwrap_or(1);
        [wanted, with_small_blocks].into_iter().find(|format| row.is_multiple_of(format.block_len())).unwrap_or(F16)
    }
}

impl FromStr for Recipe {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let alias = ALIASES.into_iter().find(|(short, _)| short.eq_ignore_ascii_case(name));
        let name = alias.map_or(name, |(_, full)| full);
        if let Some(&mix) = MIXES.iter().find(|mix| mix.name.eq_ignore_ascii_case(name)) {
            return Ok(Self(Kind::Mixed(mix)));
        }
        if let Some((name, scheme)) = SCHEMES.into_iter().find(|(known, _)| known.eq_ignore_ascii_case(name)) {
            return Ok(Self(Kind::Folder(name, scheme)));
        }
        name.parse().map(Self::with_fine_output).map_err(|_| {
            let mut names: Vec<_> =
                MIXES.iter().map(|mix| mix.name).chain(Format::ALL.iter().map(|f| f.name())).collect();
            names.extend(SCHEMES.map(|(name, _)| name));
            names.sort_unstable();
            names.dedup();
            Error::Argument(format!("unknown type {name:?}; the formats and recipes are {}", names.join(", ")))
        })
    }
}

impl fmt::Display for Recipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.0 {
            Kind::Uniform(format) => format.name(),
            Kind::Mixed(mix) => mix.name,
            Kind::Folder(name, _) => name,
        })
    }
}
