//! The settings that differ from layer to layer.

use serde_json::Value;

use super::json::require_one_of;
use super::{CONTEXT, Key, LAYERS, Settings, whole};
use crate::{Error, Result};

/// As many as llama.cpp runs.
const MAX_LAYERS: usize = 512;
const DRAFT_LAYERS: &str = "nextn_predict_layers";
pub(super) const LAYER_TYPES: &str = "layer_types";
pub(crate) const WINDOW: Key = Key { json: "sliding_window", gguf: "attention.sliding_window" };

impl Settings<'_> {
    /// How many layers run.
    pub fn layers(&self) -> Result<usize> {
        let all = self.size(LAYERS)?;
        if all > MAX_LAYERS {
            return Err(Error::Unsupported(format!("model of {all} layers; the limit is {MAX_LAYERS}")));
        }
        // Any other value is left unread, and so is refused.
        let drafts = self.stored(DRAFT_LAYERS).as_u64().filter(|&drafts| (1..all as u64).contains(&drafts));
        let Some(drafts) = drafts else { return Ok(all) };
        self.record(DRAFT_LAYERS, 0_u32);
        self.record.borrow_mut().draft_layers = drafts as usize;
        Ok(all - drafts as usize)
    }

    /// The sliding window, unless there is none that is shorter than the context.
    pub fn window(&self) -> Result<Option<usize>> {
        let (_, value) = self.look_up(WINDOW);
        if value.is_null() || (self.gguf().is_some() && value == 0) {
            return Ok(None);
        }
        let context = self.size(CONTEXT)?;
        let window = self.size(WINDOW)?;
        Ok((window < context).then_some(window))
    }

    /// For each layer, whether `layer_types` gives it one of `kinds` rather than full attention, if there is that key.
    pub fn layer_types(&self, kinds: &[&str]) -> Result<Option<Vec<bool>>> {
        self.json_keys_read.borrow_mut().push(LAYER_TYPES);
        let is_kind = |value: &Value| {
            if value.is_null() {
                return Err(Error::Invalid(format!("{LAYER_TYPES} must name the type of each layer, not null")));
            }
            if value.as_str().is_some_and(|name| kinds.iter().any(|kind| kind.eq_ignore_ascii_case(name))) {
                return Ok(true);
            }
            require_one_of(LAYER_TYPES, value, &["\"full_attention\"", "\"attention\""]).map(|()| false)
        };
        match self.json(LAYER_TYPES) {
            Value::Null => Ok(None),
            types => self.one_for_each_layer(LAYER_TYPES, types)?.iter().map(is_kind).collect::<Result<_>>().map(Some),
        }
    }

    /// For each layer, whether it is of `kind` rather than of full attention. The settings list them, a GGUF file under
    /// `list_key`, or else every so many layers end with one of full attention, as `period` says.
    pub fn layer_pattern(&self, kind: &str, list_key: &str, period: Key, default_period: usize) -> Result<Vec<bool>> {
        let layers = self.layers()?;
        let periodic = |period: usize| Vec::from_iter((1..=layers).map(|count| count % period != 0));
        let pattern = match (self.stored(list_key), self.layer_types(&[kind])?) {
            (list @ Value::Array(_), _) => {
                self.one_for_each_layer(list_key, &list)?.iter().map(|flag| *flag != false && *flag != 0).collect()
            }
            (_, Some(pattern)) => pattern,
            _ => periodic(self.size_or(period, default_period)?),
        };
        // Older releases of llama.cpp read only the period.
        let found = pattern.iter().position(|&is_kind| !is_kind).unwrap_or(layers) + 1;
        self.record(period.gguf, found as u32);
        if pattern != periodic(found) || list_key != period.gguf {
            self.record(list_key, pattern.clone());
        }
        Ok(pattern)
    }

    /// A GGUF file's size for each layer, from a list or from one number. Zero stands for a part that a layer lacks.
    pub fn stored_sizes(&self, gguf_key: &str) -> Result<Vec<usize>> {
        let name = self.full_key(gguf_key);
        let size = |value: &Value| if *value == 0 { Ok(0) } else { whole(&name, value) };
        let sizes = match self.stored(gguf_key) {
            list @ Value::Array(_) => self.one_for_each_layer(&name, &list)?.iter().map(size).collect::<Result<_>>()?,
            one => vec![size(&one)?; self.layers()?],
        };
        self.record_sizes(gguf_key, &sizes);
        Ok(sizes)
    }

    pub fn record_sizes(&self, gguf_key: &str, sizes: &[usize]) {
        match sizes.iter().all(|&size| size == sizes[0]) {
            true => self.record(gguf_key, sizes[0] as u32),
            false => self.record(gguf_key, Vec::from_iter(sizes.iter().map(|&size| size as i32))),
        }
    }

    /// A GGUF file's lists may go on, for layers that do not run.
    fn one_for_each_layer<'v>(&self, name: &str, list: &'v Value) -> Result<&'v [Value]> {
        let layers = self.layers()?;
        match list.as_array() {
            Some(list) if list.len() == layers || (self.gguf().is_some() && list.len() > layers) => Ok(&list[..layers]),
            _ => Err(Error::Invalid(format!("{name} must be a list with an entry for each of the {layers} layers"))),
        }
    }
}
