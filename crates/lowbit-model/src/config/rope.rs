//! RoPE's base and scaling, which the two kinds of file state quite differently.

use lowbit::Pairing;
use lowbit_formats::gguf;
use serde_json::Value;

use super::json::require_one_of;
use super::{CONTEXT, Key, Settings, positive};
use crate::schema::ROPE_FACTORS;
use crate::spec::{Llama3Scaling, PairFactors, RopeSpec};
use crate::{Error, Result};

const BASE: Key = Key { json: "rope_theta", gguf: "rope.freq_base" };
const DEFAULT_BASE: f32 = 10_000.0;
const SCALING_TYPE: &str = "rope.scaling.type";
const LINEAR_FACTOR: Key = Key { json: "factor", gguf: "rope.scaling.factor" };
/// What older GGUF files have instead.
const OLD_LINEAR_FACTOR: Key = Key { json: "factor", gguf: "rope.scale_linear" };

impl Settings<'_> {
    /// RoPE on all the channels of a head.
    pub fn rope(&self, pairing: Pairing, head_size: usize) -> Result<RopeSpec> {
        self.implies("rope.dimension_count", head_size as u32)?;
        match self.gguf() {
            Some(file) => self.rope_in_gguf(file, pairing),
            None => self.rope_in_json(pairing),
        }
    }

    fn rope_in_gguf(&self, file: &gguf::File, pairing: Pairing) -> Result<RopeSpec> {
        let base = if self.has(BASE) { self.number(BASE)? } else { DEFAULT_BASE };
        let old_factor = self.factor(OLD_LINEAR_FACTOR)?;
        let factor = if self.has(LINEAR_FACTOR) { self.factor(LINEAR_FACTOR)? } else { old_factor };
        // Any type but this one and linear is left unread, and so is refused.
        let is_scaled = self.stored(SCALING_TYPE) != "none";
        Ok(RopeSpec {
            base,
            pairing,
            linear_factor: factor.filter(|_| is_scaled).unwrap_or(1.0),
            pair_factors: file.contains(ROPE_FACTORS).then_some(PairFactors::Stored),
        })
    }

    /// As in `transformers`, `rope_scaling` replaces all of `rope_parameters` unless it is empty, and the top level
    /// supplies what that lacks.
    fn rope_in_json(&self, pairing: Pairing) -> Result<RopeSpec> {
        let scaling = self.json("rope_scaling");
        let is_empty = scaling.is_null() || scaling.as_object().is_some_and(|keys| keys.is_empty());
        let name = if is_empty { "rope_parameters" } else { "rope_scaling" };
        let rope = self.json(name);
        let unsupported = || Error::Unsupported(format!("{name} {rope}; linear, dynamic and llama3 are implemented"));
        // An object inside would give each type of layer parameters of its own.
        if !rope.is_null() && rope.as_object().is_none_or(|keys| keys.values().any(Value::is_object)) {
            return Err(unsupported());
        }
        let inner_or_top = |key: &str| if rope[key].is_null() { self.json(key) } else { &rope[key] };
        require_one_of("partial_rotary_factor", inner_or_top("partial_rotary_factor"), &["1", "1.0"])?;

        let base = match inner_or_top(BASE.json) {
            Value::Null => DEFAULT_BASE,
            base => positive(BASE.json, base)?,
        };
        self.record(BASE.gguf, base);
        let mut spec = RopeSpec { base, pairing, linear_factor: 1.0, pair_factors: None };
        let kind = if rope["rope_type"].is_null() { &rope["type"] } else { &rope["rope_type"] };
        match kind.as_str().map(str::to_lowercase).as_deref() {
            None if kind.is_null() && rope["factor"].is_null() => {}
            // Dynamic scaling begins only past the context.
            Some("default" | "dynamic") => {}
            Some("linear") => {
                spec.linear_factor = positive("RoPE's factor", &rope["factor"])?;
                self.record(SCALING_TYPE, "linear");
                self.record(LINEAR_FACTOR.gguf, spec.linear_factor);
            }
            Some("llama3") => spec.pair_factors = Some(PairFactors::Llama3(self.llama3_scaling(rope)?)),
            _ => return Err(unsupported()),
        }
        Ok(spec)
    }

    fn llama3_scaling(&self, rope: &Value) -> Result<Llama3Scaling> {
        const ORIGINAL: &str = "original_max_position_embeddings";
        let number = |key: &str, value: &Value| positive(&format!("RoPE's {key}"), value).map(f64::from);
        // Unlike every other parameter, this one is taken from the top level first.
        let original = [self.json(ORIGINAL), &rope[ORIGINAL]].into_iter().find(|value| !value.is_null());
        let low = number("low_freq_factor", &rope["low_freq_factor"])?;
        let high = number("high_freq_factor", &rope["high_freq_factor"])?;
        if low > high {
            return Err(Error::Invalid("RoPE's low_freq_factor is above its high_freq_factor".into()));
        }
        Ok(Llama3Scaling {
            factor: number("factor", &rope["factor"])?,
            low,
            high: high.max(low.next_up()),
            original_context: number(ORIGINAL, original.unwrap_or(self.json(CONTEXT.json)))?,
        })
    }
}
