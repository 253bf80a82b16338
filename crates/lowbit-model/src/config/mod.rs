//! A model's settings, read the same way from `config.json` and from a GGUF file's metadata.
//!
//! What an architecture reads is recorded under GGUF's keys. The record is the metadata of a GGUF file that is made from
//! a folder, and it shows which keys of a GGUF file nothing has read.

mod gguf;
mod json;
mod rope;
mod scheme;

use std::cell::RefCell;

use lowbit_formats::gguf::{self as gguf_file, Metadata};
pub(crate) use scheme::Scheme;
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
}

impl<'a> Settings<'a> {
    fn new(source: Source<'a>, model_type: &'static str, gguf_name: &'static str) -> Self {
        let mut record = Record::default();
        record.metadata.insert(gguf::ARCHITECTURE, gguf_name);
        Self { source, model_type, gguf_name, record: record.into() }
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
        let size = value.as_u64().filter(|size| (1..=MAX_SIZE).contains(size));
        let size = size.ok_or_else(|| Error::Invalid(format!("{name} must be a whole number from 1 to {MAX_SIZE}")))?;
        self.record(key.gguf, size as u32);
        Ok(size as usize)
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
        match self.json(json_key) {
            Value::Null => Ok(false),
            Value::Bool(flag) => Ok(*flag),
            other => Err(Error::Invalid(format!("{json_key} must be true or false, not {other}"))),
        }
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

    /// Refuses what the architecture has not read, if it can change the result.
    pub fn finish(self) -> Result<Record> {
        match &self.source {
            Source::Json(json) => json::refuse_unimplemented(json)?,
            Source::Gguf(file) => self.refuse_unread(file.metadata())?,
        }
        Ok(self.record.into_inner())
    }

    /// The key's name, for messages, and its value, which is null if it is absent.
    fn look_up(&self, key: Key) -> (String, Value) {
        match &self.source {
            Source::Json(json) => (key.json.into(), json[key.json].clone()),
            Source::Gguf(_) => (self.full_key(key.gguf), self.stored(key.gguf)),
        }
    }
}

fn positive(name: &str, value: &Value) -> Result<f32> {
    let number = value.as_f64().map(|number| number as f32).filter(|number| number.is_finite() && *number > 0.0);
    number.ok_or_else(|| Error::Invalid(format!("{name} must be a positive number")))
}
