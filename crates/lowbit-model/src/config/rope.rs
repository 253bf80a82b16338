//! RoPE's base and scaling, which the two kinds of file state quite differently.

use lowbit::Pairing;
use lowbit_formats::gguf;
use serde_json::{Map, Value};

use super::json::require_one_of;
use super::{CONTEXT, Key, Settings, flag, positive, whole};
use crate::schema::{LONG_ROPE_FACTORS, ROPE_FACTORS, SHORT_ROPE_FACTORS};
use crate::spec::{PairFactors, RopeSpec, Yarn, blend};
use crate::{Error, Result};

const BASE: Key = Key { json: "rope_theta", gguf: "rope.freq_base" };
const WINDOW_BASE: Key = Key { json: "rope_local_base_freq", gguf: "rope.freq_base_swa" };
const DEFAULT_BASE: f32 = 10_000.0;
const CHANNELS: Key = Key { json: "partial_rotary_factor", gguf: "rope.dimension_count" };
const SCALING_TYPE: &str = "rope.scaling.type";
const FACTOR: Key = Key { json: "factor", gguf: "rope.scaling.factor" };
/// What older GGUF files have instead.
const OLD_FACTOR: Key = Key { json: "factor", gguf: "rope.scale_linear" };
const ORIGINAL_CONTEXT: Key =
    Key { json: "original_max_position_embeddings", gguf: "rope.scaling.original_context_length" };
/// In GGUF it comes on top of YaRN's own.
const MAGNITUDE: Key = Key { json: "attention_factor", gguf: "rope.scaling.attn_factor" };

/// llama.cpp's converter writes these four, and llama.cpp does not read them.
const YARN_MAGNITUDE: Key = Key { json: "attention_factor", gguf: "rope.scaling.yarn_attn_factor" };
const YARN_FAST: Key = Key { json: "beta_fast", gguf: "rope.scaling.yarn_beta_fast" };
const YARN_SLOW: Key = Key { json: "beta_slow", gguf: "rope.scaling.yarn_beta_slow" };
const YARN_TRUNCATE: Key = Key { json: "truncate", gguf: "rope.scaling.yarn_truncate" };
const DEFAULT_YARN: Yarn = Yarn { original_context: 0, fast: 32.0, slow: 1.0, truncate: true };

/// The factor by which llama.cpp keeps a pair from turning.
const STILL: f32 = 1e30;
/// The most channels that the op rotates.
const MAX_CHANNELS: usize = 1024;

/// Which channels of a head an architecture's RoPE rotates, and in which pairs.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Rotary {
    Whole(Pairing),
    /// The first, in halves. The settings say how many.
    Partial,
}

impl Settings<'_> {
    pub fn rope(&self, rotary: Rotary, head_size: usize) -> Result<RopeSpec> {
        if let Some(file) = self.gguf() {
            return self.rope_in_gguf(file, rotary, head_size);
        }
        // As in `transformers`, `rope_scaling` replaces all of `rope_parameters` unless it is empty.
        let scaling = self.json("rope_scaling");
        let is_empty = scaling.is_null() || scaling.as_object().is_some_and(|keys| keys.is_empty());
        let name = if is_empty { "rope_parameters" } else { "rope_scaling" };
        self.rope_in_json(name, self.json(name), rotary, head_size)
    }

    /// The RoPE of a model that has one for its layers of full attention and one for those with a window, in that
    /// order. The second is never scaled.
    pub fn rope_by_layer_type(&self, [full_size, window_size]: [usize; 2]) -> Result<[RopeSpec; 2]> {
        let rotary = Rotary::Whole(Pairing::HalfSplit);
        let windowed = |base| rotated(window_size).map(|channels| RopeSpec::plain(base, Pairing::HalfSplit, channels));
        if let Some(file) = self.gguf() {
            self.implies("rope.dimension_count_swa", window_size as u32)?;
            let base = self.factor(WINDOW_BASE)?.unwrap_or(DEFAULT_BASE);
            return Ok([self.rope_in_gguf(file, rotary, full_size)?, windowed(base)?]);
        }
        let by_type = self.json("rope_parameters");
        let is_by_type = |keys: &Map<_, _>| keys.values().all(|value| value.is_object() || value.is_null());
        if !by_type.is_null() && !by_type.as_object().is_some_and(is_by_type) {
            return Err(Error::Unsupported(format!("rope_parameters {by_type}, which are not by type of layer")));
        }
        let scaling = self.json("rope_scaling");
        if !scaling.is_null() && !scaling.is_object() {
            return Err(Error::Invalid(format!("rope_scaling must be an object, not {scaling}")));
        }
        let keys_of = |value: &Value| value.as_object().cloned().unwrap_or_default();
        let full: Map<_, _> = [&by_type["full_attention"], scaling].into_iter().flat_map(keys_of).collect();
        let window = &by_type["sliding_attention"];
        require_one_of("the rope_type of sliding_attention", &window["rope_type"], &["\"default\""])?;
        let base = match (&window[BASE.json], self.json(WINDOW_BASE.json)) {
            (Value::Null, Value::Null) => DEFAULT_BASE,
            (Value::Null, base) => positive(WINDOW_BASE.json, base)?,
            (base, _) => positive("the rope_theta of sliding_attention", base)?,
        };
        self.record(WINDOW_BASE.gguf, base);
        self.record("rope.dimension_count_swa", window_size as u32);
        Ok([self.rope_in_json("rope_parameters", &full.into(), rotary, full_size)?, windowed(base)?])
    }

    fn rope_in_gguf(&self, file: &gguf::File, rotary: Rotary, head_size: usize) -> Result<RopeSpec> {
        let channels = if rotary == Rotary::Partial { self.size_or(CHANNELS, head_size)? } else { head_size };
        let base = if self.has(BASE) { self.number(BASE)? } else { DEFAULT_BASE };
        let mut spec = self.plain_rope(base, rotary, channels, head_size)?;
        let old_factor = self.factor(OLD_FACTOR)?;
        let factor = if self.has(FACTOR) { self.factor(FACTOR)? } else { old_factor };
        let original_context = || self.size_or(ORIGINAL_CONTEXT, self.size(CONTEXT)?);

        // An unknown type is left unread, and so is refused.
        let kind = self.stored(SCALING_TYPE);
        spec.factor = factor.filter(|_| kind != "none").unwrap_or(1.0);
        spec.magnitude = self.factor(MAGNITUDE)?.unwrap_or(1.0);
        if kind == "yarn" {
            self.ignore(&[SCALING_TYPE, YARN_TRUNCATE.gguf]);
            spec.magnitude *= self.factor(YARN_MAGNITUDE)?.unwrap_or(yarn_magnitude(spec.factor, 1.0));
            spec.yarn = Some(Yarn {
                original_context: original_context()?,
                fast: self.factor(YARN_FAST)?.unwrap_or(DEFAULT_YARN.fast),
                slow: self.factor(YARN_SLOW)?.unwrap_or(DEFAULT_YARN.slow),
                truncate: self.stored(YARN_TRUNCATE.gguf) != false,
            });
        }
        if file.contains(ROPE_FACTORS) {
            spec.pair_factors = Some(PairFactors::Fixed);
        } else if file.contains(LONG_ROPE_FACTORS) {
            self.implies(SCALING_TYPE, "longrope")?;
            spec.pair_factors = Some(PairFactors::ByContext { original_context: original_context()? });
        }
        Ok(spec)
    }

    /// The top level of the settings supplies what `rope` lacks.
    fn rope_in_json(&self, name: &str, rope: &Value, rotary: Rotary, head_size: usize) -> Result<RopeSpec> {
        let unsupported = || {
            let known = "linear, dynamic, llama3, yarn, longrope and proportional";
            Error::Unsupported(format!("{name} {rope}; {known} are implemented"))
        };
        // An object inside would give each type of layer parameters of its own.
        if !rope.is_null() && rope.as_object().is_none_or(|keys| keys.values().any(Value::is_object)) {
            return Err(unsupported());
        }
        let inner_or_top = |key: &str| if rope[key].is_null() { self.json(key) } else { &rope[key] };
        let kind = if rope["rope_type"].is_null() { &rope["type"] } else { &rope["rope_type"] };
        let kind_name = kind.as_str().map(str::to_lowercase);

        let share = inner_or_top(CHANNELS.json);
        let is_proportional = kind_name.as_deref() == Some("proportional");
        if rotary != Rotary::Partial && !is_proportional {
            require_one_of(CHANNELS.json, share, &["1", "1.0"])?;
        }
        let turning = match share {
            Value::Null => head_size,
            share => match share.as_f64() {
                Some(share) if share > 0.0 && share <= 1.0 => (head_size as f64 * share) as usize,
                _ => return Err(Error::Invalid(format!("{} must be above 0 and at most 1", CHANNELS.json))),
            },
        };
        let base = match inner_or_top(BASE.json) {
            Value::Null => DEFAULT_BASE,
            base => positive(BASE.json, base)?,
        };
        self.record(BASE.gguf, base);
        let mut spec = self.plain_rope(base, rotary, if is_proportional { head_size } else { turning }, head_size)?;

        let parameters = Parameters { settings: self, rope };
        match kind_name.as_deref() {
            None if kind.is_null() && rope["factor"].is_null() => {}
            // Dynamic scaling begins only past the context.
            Some("default" | "dynamic") => {}
            Some("linear") => parameters.linear(&mut spec)?,
            Some("llama3") => parameters.llama3(&mut spec)?,
            // Phi-3 has had all three names for it.
            Some("longrope" | "su" | "yarn") if !rope["long_factor"].is_null() => parameters.long_rope(&mut spec)?,
            Some("yarn") => parameters.yarn(&mut spec)?,
            Some("proportional") => parameters.proportional(&mut spec, turning / 2)?,
            _ => return Err(unsupported()),
        }
        Ok(spec)
    }

    fn plain_rope(&self, base: f32, rotary: Rotary, channels: usize, head_size: usize) -> Result<RopeSpec> {
        if !(1..=head_size).contains(&channels) {
            return Err(Error::Invalid(format!("RoPE cannot rotate {channels} channels of a head of {head_size}")));
        }
        self.implies(CHANNELS.gguf, channels as u32)?;
        let pairing = if let Rotary::Whole(pairing) = rotary { pairing } else { Pairing::HalfSplit };
        Ok(RopeSpec::plain(base, pairing, rotated(channels)?))
    }
}

/// Refuses a number of channels that RoPE cannot rotate.
fn rotated(channels: usize) -> Result<usize> {
    match channels {
        _ if !channels.is_multiple_of(2) => {
            Err(Error::Invalid(format!("RoPE rotates pairs of channels, but a head has {channels}")))
        }
        ..=MAX_CHANNELS => Ok(channels),
        _ => Err(Error::Unsupported(format!("RoPE on {channels} channels; the limit is {MAX_CHANNELS}"))),
    }
}

fn yarn_magnitude(factor: f32, weight: f32) -> f32 {
    1.0 + 0.1 * weight * factor.max(1.0).ln()
}

/// What `config.json` says of one kind of scaling. Each method applies its kind, and records it for GGUF.
struct Parameters<'a> {
    settings: &'a Settings<'a>,
    rope: &'a Value,
}

impl Parameters<'_> {
    fn linear(&self, spec: &mut RopeSpec) -> Result<()> {
        spec.factor = self.number(FACTOR.json)?;
        self.settings.record(SCALING_TYPE, "linear");
        self.settings.record(FACTOR.gguf, spec.factor);
        Ok(())
    }

    /// Slows the pairs that turn fewer than `low` times in the original context, and spares those that turn more than
    /// `high` times.
    fn llama3(&self, spec: &mut RopeSpec) -> Result<()> {
        let (low, high) = (f64::from(self.number("low_freq_factor")?), f64::from(self.number("high_freq_factor")?));
        if low > high {
            return Err(Error::Invalid("RoPE's low_freq_factor is above its high_freq_factor".into()));
        }
        let (factor, original_context) = (self.number(FACTOR.json)?.into(), self.original_context()? as f64);
        let spared =
            |pair| ((spec.turns(pair, original_context) - low) / (high.max(low.next_up()) - low)).clamp(0.0, 1.0);
        let factors = (0..spec.channels / 2).map(|pair| blend(factor, 1.0 - spared(pair)));
        self.settings.compute(ROPE_FACTORS, factors.collect());
        spec.pair_factors = Some(PairFactors::Fixed);
        Ok(())
    }

    fn yarn(&self, spec: &mut RopeSpec) -> Result<()> {
        let settings = self.settings;
        let yarn = Yarn {
            original_context: self.original_context()?,
            fast: self.optional(YARN_FAST.json)?.unwrap_or(DEFAULT_YARN.fast),
            slow: self.optional(YARN_SLOW.json)?.unwrap_or(DEFAULT_YARN.slow),
            truncate: flag(YARN_TRUNCATE.json, &self.rope[YARN_TRUNCATE.json])?.unwrap_or(DEFAULT_YARN.truncate),
        };
        spec.factor = self.factor()?;
        spec.yarn = Some(yarn);
        let usual = yarn_magnitude(spec.factor, 1.0);
        spec.magnitude =
            match (self.optional(MAGNITUDE.json)?, self.optional("mscale")?, self.optional("mscale_all_dim")?) {
                (Some(stated), ..) => stated,
                (_, Some(over), Some(under)) => yarn_magnitude(spec.factor, over) / yarn_magnitude(spec.factor, under),
                _ => usual,
            };

        settings.record(SCALING_TYPE, "yarn");
        settings.record(FACTOR.gguf, spec.factor);
        settings.record(ORIGINAL_CONTEXT.gguf, yarn.original_context as u32);
        settings.record(MAGNITUDE.gguf, spec.magnitude / usual);
        if (Yarn { original_context: 0, ..yarn }) != DEFAULT_YARN {
            settings.record(YARN_FAST.gguf, yarn.fast);
            settings.record(YARN_SLOW.gguf, yarn.slow);
            settings.record(YARN_TRUNCATE.gguf, yarn.truncate);
            settings.caveat("llama.cpp will take YaRN's defaults for beta_fast, beta_slow and truncate");
        }
        Ok(())
    }

    fn long_rope(&self, spec: &mut RopeSpec) -> Result<()> {
        let pairs = spec.channels / 2;
        for (key, tensor) in [("long_factor", LONG_ROPE_FACTORS), ("short_factor", SHORT_ROPE_FACTORS)] {
            let Some(factors) = self.rope[key].as_array().filter(|factors| factors.len() == pairs) else {
                return Err(Error::Invalid(format!("RoPE's {key} must be a list of {pairs} numbers")));
            };
            let name = format!("each of RoPE's {key}");
            self.settings.compute(tensor, factors.iter().map(|factor| positive(&name, factor)).collect::<Result<_>>()?);
        }
        let original_context = self.original_context()?;
        let usual = (1.0 + self.factor()?.max(1.0).log(original_context as f32)).sqrt();
        spec.magnitude = self.optional(MAGNITUDE.json)?.unwrap_or(usual);
        spec.pair_factors = Some(PairFactors::ByContext { original_context });
        self.settings.record(SCALING_TYPE, "longrope");
        self.settings.record(ORIGINAL_CONTEXT.gguf, original_context as u32);
        self.settings.record(MAGNITUDE.gguf, spec.magnitude);
        Ok(())
    }

    /// Only the first pairs turn, as fast as they would if all did.
    fn proportional(&self, spec: &mut RopeSpec, turning_pairs: usize) -> Result<()> {
        let factor = self.optional(FACTOR.json)?.unwrap_or(1.0);
        let factors = (0..spec.channels / 2).map(|pair| if pair < turning_pairs { factor } else { STILL });
        self.settings.compute(ROPE_FACTORS, factors.collect());
        spec.pair_factors = Some(PairFactors::Fixed);
        Ok(())
    }

    /// The stated one, or else by how much the context has grown.
    fn factor(&self) -> Result<f32> {
        let growth = self.settings.size(CONTEXT)? as f32 / self.original_context()? as f32;
        Ok(self.optional(FACTOR.json)?.unwrap_or(growth))
    }

    /// Unlike every other parameter, this one is taken from the top level first.
    fn original_context(&self) -> Result<usize> {
        let key = ORIGINAL_CONTEXT.json;
        match [self.settings.json(key), &self.rope[key]].into_iter().find(|value| !value.is_null()) {
            Some(value) => whole(key, &(positive(key, value)? as u64).into()),
            None => self.settings.size(CONTEXT),
        }
    }

    fn number(&self, key: &str) -> Result<f32> {
        positive(&format!("RoPE's {key}"), &self.rope[key])
    }

    fn optional(&self, key: &str) -> Result<Option<f32>> {
        (!self.rope[key].is_null()).then(|| self.number(key)).transpose()
    }
}
