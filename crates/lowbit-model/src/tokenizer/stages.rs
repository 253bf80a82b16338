//! The crate's models and other stages from their JSON, with a message for the faults on which it would panic.

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::normalizers::Precompiled;
use tokenizers::{ModelWrapper, NormalizerWrapper};

use super::guard::{guarded, invalid};
use crate::Result;

/// The settings of a BPE model, as `tokenizer.json` names them. Dropout is for training, and is left out.
#[derive(Default, PartialEq, Deserialize, Serialize)]
pub(super) struct BpeOptions {
    pub unk_token: Option<String>,
    pub continuing_subword_prefix: Option<String>,
    pub end_of_word_suffix: Option<String>,
    pub fuse_unk: Option<bool>,
    pub byte_fallback: Option<bool>,
    pub ignore_merges: Option<bool>,
}

impl BpeOptions {
    pub fn of(model: &BPE) -> Self {
        Self {
            unk_token: model.unk_token.clone(),
            continuing_subword_prefix: model.continuing_subword_prefix.clone().filter(|prefix| !prefix.is_empty()),
            end_of_word_suffix: model.end_of_word_suffix.clone().filter(|suffix| !suffix.is_empty()),
            fuse_unk: model.fuse_unk.then_some(true),
            byte_fallback: model.byte_fallback.then_some(true),
            ignore_merges: model.ignore_merges.then_some(true),
        }
    }

    pub fn build(self, vocab: Vocab, merges: Merges) -> Result<ModelWrapper> {
        let prefix = self.continuing_subword_prefix.as_deref().unwrap_or_default();
        let is_known = |(left, right): &(String, String)| {
            let joined = right.strip_prefix(prefix).map(|rest| format!("{left}{rest}"));
            joined.is_some_and(|joined| [left, right, &joined].iter().all(|&token| vocab.contains_key(token)))
        };
        if let Some(merge) = merges.iter().find(|merge| !is_known(merge)) {
            return Err(invalid(format!("the merge {merge:?} needs a token that is not in the vocabulary")));
        }
        let mut builder = BPE::builder().vocab_and_merges(vocab, merges);
        if let Some(prefix) = self.continuing_subword_prefix {
            builder = builder.continuing_subword_prefix(prefix);
        }
        let mut model = builder.build().map_err(invalid)?;
        model.unk_token = self.unk_token;
        model.end_of_word_suffix = self.end_of_word_suffix;
        model.fuse_unk = self.fuse_unk.unwrap_or(false);
        model.byte_fallback = self.byte_fallback.unwrap_or(false);
        model.ignore_merges = self.ignore_merges.unwrap_or(false);
        Ok(model.into())
    }
}

/// Reads a normalizer as `tokenizer.json` writes it.
pub(super) fn parse_normalizer(json: &Value) -> Result<Option<NormalizerWrapper>> {
    // The crate panics on a `Precompiled` that it cannot read, unless it is asked for just that type.
    let mut steps = vec![json];
    while let Some(step) = steps.pop() {
        steps.extend(step["normalizers"].as_array().into_iter().flatten());
        if step["type"] == "Precompiled" {
            require_whole_trie(step["precompiled_charsmap"].as_str().unwrap_or_default())?;
            let unreadable = |cause| invalid(format!("the Precompiled normalizer has no valid map ({cause})"));
            serde_json::from_str::<Precompiled>(&step.to_string()).map_err(unreadable)?;
        }
    }
    parse_stage("normalizer", json)
}

/// A map starts with the size of its trie, which the crate would allocate unchecked.
fn require_whole_trie(map: &str) -> Result<()> {
    let bytes = BASE64_STANDARD_NO_PAD.decode(map.trim_end_matches('=')).unwrap_or_default();
    match bytes.split_first_chunk() {
        Some((&size, rest)) if u32::from_le_bytes(size) as usize <= rest.len() => Ok(()),
        _ => Err(invalid("the Precompiled normalizer's map is missing or cut short")),
    }
}

/// Reads the entry `name` of `tokenizer.json`, which may be null.
///
/// It takes JSON that is already parsed, because the crate panics on a syntax error inside a decoder.
pub(super) fn parse_stage<T: DeserializeOwned>(name: &str, json: &Value) -> Result<Option<T>> {
    guarded(|| Ok(Option::deserialize(json).map_err(|cause| format!("{name}: {cause}"))?))
}

/// Reads a model as `tokenizer.json` writes it.
pub(super) fn parse_model(mut json: Value) -> Result<ModelWrapper> {
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Merge {
        Spaced(String),
        Pair(String, String),
    }

    let Some(merges) = json.get_mut("merges").map(Value::take) else {
        return guarded(|| Ok(ModelWrapper::deserialize(json)?));
    };
    let pair = |merge: Value| match Merge::deserialize(merge) {
        Ok(Merge::Pair(left, right)) => Ok((left, right)),
        Ok(Merge::Spaced(merge)) => match merge.split_once(' ') {
            Some((left, right)) => Ok((left.into(), right.into())),
            None => Err(invalid(format!("the merge {merge:?} is no pair"))),
        },
        Err(_) => Err(invalid("a merge is neither a string nor a pair of them")),
    };
    let Value::Array(merges) = merges else { return Err(invalid("the merges are not a list")) };
    let merges = merges.into_iter().map(pair).collect::<Result<_>>()?;
    let vocab = Vocab::deserialize(json["vocab"].take()).map_err(|cause| invalid(format!("vocab: {cause}")))?;
    BpeOptions::deserialize(json).map_err(invalid)?.build(vocab, merges)
}
