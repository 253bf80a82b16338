//! A model's settings, read the same way from `config.json` and from a GGUF file's metadata.
//!
//! What an architecture reads is recorded under GGUF's keys. The record is the metadata of a GGUF file that is made from
//! a folder, and it shows which keys of a GGUF file nothing has read.

mod compressed;
mod floats;
mod gguf;
mod grid;
mod json;
mod layers;
mod lora;
mod rope;
mod scheme;

use std::cell::RefCell;
use std::collections::BTreeMap;

pub(crate) use floats::Floats;
pub(crate) use grid::{Grid, Packing};
pub(crate) use json::text_model;
pub(crate) use layers::WINDOW;
pub(crate) use lora::LoraConfig;
use lowbit_formats::gguf::{self as gguf_file, Metadata};
pub(crate) use rope::Rotary;
pub(crate) use scheme::{Quantization, Scheme};
use serde_json::Value;

use crate::{Error, Result};

/// Far above any model's sizes, and small enough that no product of two overflows.
const MAX_SIZE: u64 = 1 << 30;

/// A setting's names. That in GGUF follows the architecture's name and a dot.
#[derive(Clone, Copy)]
pub(crate) struct Key {
    pub json: &'static str,
    pub gguf: &'static str,
}

pub(crate) const LAYERS: Key = Key { json: "num_hidden_layers", gguf: "block_count" };
pub(crate) const CONTEXT: Key = Key { json: "max_position_embeddings", gguf: "context_length" };

pub(crate) struct Settings<'a> {
    source: Source<'a>,
    /// The architecture's name in `config.json`.
    pub model_type: &'static str,
    /// And in GGUF.
    gguf_name: &'static str,
    record: RefCell<Record>,
    /// The keys of `config.json` that it has read, of those that are otherwise refused.
    json_keys_read: RefCell<Vec<&'static str>>,
    /// Keys of `config.json`, each with another name for it.
    aliases: &'static [(&'static str, &'static str)],
}

enum Source<'a> {
    Json(Value),
    Gguf(&'a gguf_file::File),
}

/// What an architecture made of the settings.
#[derive(Clone, Default)]
pub(crate) struct Record {
    pub metadata: Metadata,
    /// Sentences that say where llama.cpp does not follow `metadata`.
    pub caveats: Vec<String>,
    /// Why GGUF cannot describe the model at all, if it cannot.
    pub not_for_gguf: Option<&'static str>,
    /// How many layers of a GGUF file come after those that run, and only draft tokens for speculative decoding.
    pub draft_layers: usize,
    /// Whether these are the settings of a larger model's text model.
    pub is_multimodal: bool,
    /// The tensors in which GGUF keeps what a folder's settings say, by their names.
    pub tensors: BTreeMap<&'static str, Vec<f32>>,
}

impl<'a> Settings<'a> {
    fn new(source: Source<'a>, model_type: &'static str, gguf_name: &'static str) -> Self {
        let mut record = Record::default();
        record.metadata.insert(gguf::ARCHITECTURE, gguf_name);
        Self { source, model_type, gguf_name, record: record.into(), json_keys_read: RefCell::default(), aliases: &[] }
    }

    /// The file, if these are a GGUF file's settings. Its tensors say what `config.json` says with flags.
    pub fn gguf(&self) -> Option<&'a gguf_file::File> {
        match self.source {
            Source::Gguf(file) => Some(file),
            Source::Json(_) => None,
        }
    }

    pub fn size(&self, key: Key) -> Result<usize> {
        let (name, value) = self.look_up(key);
        // A GGUF file may repeat it for each layer.
        let repeated = value.as_array().filter(|all| self.gguf().is_some() && all.iter().all(|each| *each == all[0]));
        let size = whole(&name, repeated.and_then(|all| all.first()).unwrap_or(&value))?;
        self.record(key.gguf, size as u32);
        Ok(size)
    }

    /// A size that is zero if the key is absent.
    pub fn count(&self, key: Key) -> Result<usize> {
        self.json_keys_read.borrow_mut().push(key.json);
        if self.has(key) && self.look_up(key).1 != 0 {
            return self.size(key);
        }
        self.record(key.gguf, 0_u32);
        Ok(0)
    }

    pub fn size_or(&self, key: Key, default: usize) -> Result<usize> {
        if self.has(key) {
            return self.size(key);
        }
        self.record(key.gguf, default as u32);
        Ok(default)
    }

    /// A positive number.
    pub fn number(&self, key: Key) -> Result<f32> {
        let (name, value) = self.look_up(key);
        let number = positive(&name, &value)?;
        self.record(key.gguf, number);
        Ok(number)
    }

    /// A positive number, unless the key is absent or, as llama.cpp switches a factor off, zero in a GGUF file.
    pub fn factor(&self, key: Key) -> Result<Option<f32>> {
        if self.gguf().is_some() && self.look_up(key).1.as_f64() == Some(0.0) {
            self.record(key.gguf, 0_f32);
            return Ok(None);
        }
        self.has(key).then(|| self.number(key)).transpose()
    }

    /// False unless `config.json` says otherwise.
    pub fn flag(&self, json_key: &str) -> Result<bool> {
        Ok(flag(&self.json_name(json_key), self.json(json_key))?.unwrap_or(false))
    }

    pub fn has(&self, key: Key) -> bool {
        !self.look_up(key).1.is_null()
    }

    /// States a key of GGUF that follows from other settings. A file that has another value for it is refused.
    pub fn implies(&self, gguf_key: &str, value: impl Into<gguf_file::Value>) -> Result<()> {
        let value = value.into();
        let stored = self.stored(gguf_key);
        if !stored.is_null() && stored != gguf::to_json(&value) {
            return Err(Error::Unsupported(format!("setting {} = {stored}", self.full_key(gguf_key))));
        }
        self.record(gguf_key, value);
        Ok(())
    }

    /// Notes that llama.cpp will read a GGUF file of this model differently, or not at all.
    pub fn caveat(&self, sentence: &str) {
        let caveats = &mut self.record.borrow_mut().caveats;
        if !caveats.iter().any(|known| known == sentence) {
            caveats.push(sentence.into());
        }
    }

    /// Notes that no GGUF file can be made of this model, and why.
    pub fn not_for_gguf(&self, cause: &'static str) {
        self.record.borrow_mut().not_for_gguf = Some(cause);
    }

    fn compute(&self, tensor: &'static str, values: Vec<f32>) {
        self.record.borrow_mut().tensors.insert(tensor, values);
    }

    /// Refuses what the architecture has not read, if it can change the result.
    pub fn finish(self) -> Result<Record> {
        match &self.source {
            Source::Json(json) => json::refuse_unimplemented(json, &self.json_keys_read.borrow())?,
            Source::Gguf(file) => self.refuse_unread(file.metadata())?,
        }
        Ok(self.record.into_inner())
    }

    /// The key's name, for messages, and its value, which is null if it is absent.
    fn look_up(&self, key: Key) -> (String, Value) {
        match &self.source {
            Source::Json(json) => (self.json_name(key.json), json[key.json].clone()),
            Source::Gguf(_) => (self.full_key(key.gguf), self.stored(key.gguf)),
        }
    }
}

fn flag(name: &str, value: &Value) -> Result<Option<bool>> {
    match value {
        Value::Null | Value::Bool(_) => Ok(value.as_bool()),
        other => Err(Error::Invalid(format!("{name} must be true or false, not {other}"))),
    }
}

fn whole(name: &str, value: &Value) -> Result<usize> {
    let size = value.as_u64().filter(|size| (1..=MAX_SIZE).contains(size)).map(|size| size as usize);
    size.ok_or_else(|| Error::Invalid(format!("{name} must be a whole number from 1 to {MAX_SIZE}")))
}

fn positive(name: &str, value: &Value) -> Result<f32> {
    let number = value.as_f64().map(|number| number as f32).filter(|number| number.is_finite() && *number > 0.0);
    number.ok_or_else(|| Error::Invalid(format!("{name} must be a positive number")))
}
