//! A tokenizer from a GGUF file's keys.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use lowbit_formats::gguf::{Metadata, Strings};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokenizers::models::bpe::{Merges, Vocab};
use tokenizers::{DecoderWrapper, ModelWrapper, PreTokenizerWrapper};

use super::attributes::{Attributes, one_each};
use super::splits::{self, Rule};
use super::*;
use crate::tokenizer::Tokenizer;
use crate::tokenizer::chat::DEFAULT_TEMPLATE;
use crate::tokenizer::guard::{guarded, invalid};
use crate::tokenizer::pipeline::Pipeline;
use crate::tokenizer::sentencepiece::Scores;
use crate::tokenizer::stages::{BpeOptions, parse_model, parse_normalizer, parse_stage};
use crate::{Error, Result};

impl Tokenizer {
    /// Reads a file's tokenizer, for a model with `size` rows in its embedding.
    pub(crate) fn from_gguf(metadata: &Metadata, size: usize) -> Result<Self> {
        let keys = Keys::new(metadata)?;
        let count = keys.tokens.iter().len();
        if count > size {
            return Err(Error::Invalid(format!("the tokenizer has {count} tokens, but the embedding {size}")));
        }
        let (model, scores) = keys.model()?;
        let mut tokenizer = tokenizers::Tokenizer::new(model);
        let normalizer = match (keys.extra::<Value>(extra::NORMALIZER)?, keys.kind) {
            (Some(normalizer), _) => normalizer,
            (None, Kind::SentencePiece) => sentencepiece_normalizer(metadata.optional(SPACE_PREFIX)?.unwrap_or(true)),
            (None, Kind::Gemma4) => sentencepiece_normalizer(false),
            (None, Kind::ByteLevel) => Value::Null,
        };
        tokenizer.with_normalizer(parse_normalizer(&normalizer)?).map_err(invalid)?;
        tokenizer.with_pre_tokenizer(keys.pre_tokenizer()?);
        let decoder = keys.extra::<Value>(extra::DECODER)?.unwrap_or_default();
        tokenizer.with_decoder(parse_stage::<DecoderWrapper>(extra::DECODER, &decoder)?);

        let Attributes { added, unused, mut ends } = keys.attributes(|text| tokenizer.token_to_id(text))?;
        let added = keys.extra(extra::ADDED_TOKENS)?.unwrap_or(added);
        guarded(|| tokenizer.add_tokens(added))?;
        tokenizer.set_encode_special_tokens(keys.extra(extra::SPLIT_SPECIAL_TOKENS)?.unwrap_or(false));
        if let Some(stated) = keys.extra(extra::ENDS)? {
            ends = stated;
            ends.extend(metadata.optional::<u32>(EOS)?);
        }

        let mut pipeline = Pipeline::new(tokenizer, &ends);
        pipeline.scores = scores;
        pipeline.unused = unused;
        let (prefix, suffix) = keys.extra(extra::AFFIXES)?.map_or_else(|| keys.affixes(), Ok)?;
        Ok(Self {
            pipeline,
            prefix,
            suffix,
            stated_bos: keys.id(BOS)?,
            ends,
            special_tokens: keys.extra(extra::SPECIAL_TOKENS)?.map_or_else(|| keys.special_tokens(), Ok)?,
            templates: keys.templates()?,
            prefixes_chats: keys.extra(extra::CHAT_ADDS_BOS)?.unwrap_or(true),
        })
    }
}

/// What llama.cpp does to each stretch of text between added tokens, before it merges by score.
pub(super) fn sentencepiece_normalizer(space_prefix: bool) -> Value {
    let replace = json!({ "type": "Replace", "pattern": { "String": " " }, "content": "▁" });
    let prepend = json!({ "type": "Prepend", "prepend": "▁" });
    if space_prefix { json!({ "type": "Sequence", "normalizers": [prepend, replace] }) } else { replace }
}

/// A file's keys. Where a method returns what the standard ones say, the writer uses it to see what they lose.
pub(super) struct Keys<'a> {
    metadata: &'a Metadata,
    tokens: &'a Strings,
    kind: Kind,
}

impl<'a> Keys<'a> {
    pub fn new(metadata: &'a Metadata) -> Result<Self> {
        let kind = match metadata.get(MODEL)? {
            "llama" => Kind::SentencePiece,
            "gpt2" => Kind::ByteLevel,
            "gemma4" => Kind::Gemma4,
            other => {
                let known = "SentencePiece (llama), byte-level BPE (gpt2) and gemma4 are implemented";
                return Err(Error::Unsupported(format!("tokenizer {other:?}; {known}")));
            }
        };
        Ok(Self { metadata, tokens: metadata.get(TOKENS)?, kind })
    }

    fn extra<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let parse = |json| serde_json::from_str(json).map_err(|cause| invalid(format!("{key}: {cause}")));
        self.metadata.optional::<&str>(key)?.map(parse).transpose()
    }

    fn id(&self, key: &str) -> Result<Option<u32>> {
        // SentencePiece fixes the first three ids, so a file need not state them.
        let fixed = (0..).zip([UNKNOWN, BOS, EOS]).find(|&(_, fixed)| self.kind == Kind::SentencePiece && fixed == key);
        let count = self.tokens.iter().len();
        match self.metadata.optional(key)?.or(fixed.map(|(id, _)| id)) {
            Some(id) if id as usize >= count => {
                Err(Error::Invalid(format!("{key} is {id}, but there are {count} tokens")))
            }
            id => Ok(id),
        }
    }

    fn rule(&self) -> Result<&'static Rule> {
        Rule::named(self.metadata.get(PRE)?)
    }

    fn model(&self) -> Result<(ModelWrapper, Option<Scores>)> {
        if let Some(model) = self.extra::<Value>(extra::MODEL)? {
            return Ok((parse_model(model)?, None));
        }
        let vocab: Vocab = self.tokens.iter().map(str::to_owned).zip(0..).collect();
        let options = match self.extra(extra::BPE)? {
            Some(options) => options,
            None if self.kind == Kind::SentencePiece => {
                let scores = Scores::new(&self.scores()?, self.id(UNKNOWN)?);
                return Ok((BpeOptions::default().build(vocab, Vec::new())?, Some(scores)));
            }
            None if self.kind == Kind::Gemma4 => BpeOptions { byte_fallback: Some(true), ..Default::default() },
            None => BpeOptions { ignore_merges: Some(self.rule()?.ignore_merges), ..Default::default() },
        };
        let merges = self.merges(&vocab)?;
        Ok((options.build(vocab, merges)?, None))
    }

    fn scores(&self) -> Result<Vec<f32>> {
        let count = self.tokens.iter().len();
        if let Ok(Some(integers)) = self.metadata.optional::<&[i32]>(SCORES) {
            return Ok(one_each(SCORES, integers, count)?.iter().map(|&score| score as f32).collect());
        }
        match self.metadata.optional::<&[f32]>(SCORES)? {
            Some(scores) => Ok(one_each(SCORES, scores, count)?.to_vec()),
            None => Ok(vec![0.0; count]),
        }
    }

    /// The merges that make a token. Of two equal ones the first counts, as in llama.cpp.
    fn merges(&self, vocab: &Vocab) -> Result<Merges> {
        let mut seen = HashSet::new();
        let mut merges = Vec::new();
        for merge in self.metadata.get::<&Strings>(MERGES)?.iter() {
            let no_pair = || invalid(format!("the merge {merge:?} is no pair"));
            let (left, right) = merge.split_once(' ').ok_or_else(no_pair)?;
            let is_known = [left, right, &[left, right].concat()].iter().all(|&token| vocab.contains_key(token));
            if is_known && seen.insert(merge) {
                merges.push((left.to_owned(), right.to_owned()));
            }
        }
        Ok(merges)
    }

    fn pre_tokenizer(&self) -> Result<Option<PreTokenizerWrapper>> {
        match self.extra::<Value>(extra::PRE_TOKENIZER)? {
            Some(json) => parse_stage(extra::PRE_TOKENIZER, &json),
            None if self.kind == Kind::SentencePiece => Ok(None),
            None if self.kind == Kind::Gemma4 => splits::split(patterns::NEWLINES).map(Some),
            None => splits::pre_tokenizer(self.rule()?.patterns, false).map(Some),
        }
    }

    /// The added tokens and end tokens, by the standard keys.
    pub fn attributes(&self, id_of: impl Fn(&str) -> Option<u32>) -> Result<Attributes> {
        let stated: BTreeSet<_> = [self.id(EOS)?, self.id(EOT)?, self.id(EOM)?].into_iter().flatten().collect();
        let count = self.tokens.iter().len();
        Attributes::read(self.metadata, self.tokens, |text| id_of(text).filter(|&id| (id as usize) < count), stated)
    }

    /// The tokens before and after a text, by the standard keys.
    pub fn affixes(&self) -> Result<(Vec<u32>, Vec<u32>)> {
        let add_bos = match self.metadata.optional(ADD_BOS)? {
            // Early files of Gemma 4 deny the BOS that it needs.
            _ if self.kind == Kind::Gemma4 => true,
            Some(stated) => stated,
            None => self.kind == Kind::SentencePiece || self.rule()?.add_bos,
        };
        let add_eos = self.metadata.optional(ADD_EOS)?.unwrap_or(false);
        Ok((Vec::from_iter(self.id(BOS)?.filter(|_| add_bos)), Vec::from_iter(self.id(EOS)?.filter(|_| add_eos))))
    }

    /// The special tokens that templates can name, by the standard keys.
    pub fn special_tokens(&self) -> Result<BTreeMap<String, String>> {
        let mut spellings = BTreeMap::new();
        for (name, key) in NAMED_TOKENS {
            // Converters write -1 for a padding token that the model lacks.
            let id = if key == PADDING { self.id(key).ok().flatten() } else { self.id(key)? };
            spellings.extend(id.map(|id| (name.to_owned(), self.tokens[id as usize].to_owned())));
        }
        Ok(spellings)
    }

    fn templates(&self) -> Result<BTreeMap<String, String>> {
        let mut templates = BTreeMap::new();
        for (key, _) in self.metadata.iter() {
            let name = match key.strip_prefix(TEMPLATE) {
                Some("") => Some(DEFAULT_TEMPLATE),
                rest => rest.and_then(|rest| rest.strip_prefix('.')),
            };
            if let Some(name) = name {
                templates.insert(name.to_owned(), self.metadata.get::<&str>(key)?.to_owned());
            }
        }
        Ok(templates)
    }
}
