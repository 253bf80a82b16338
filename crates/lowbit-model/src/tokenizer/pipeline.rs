//! The `tokenizers` crate's stages, from added tokens to the model, run so that text cannot make a control token.

use std::collections::{BTreeMap, BTreeSet};

use tokenizers::{
    AddedToken, AddedVocabulary, Model, OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer,
    PreTokenizerWrapper, Token,
};

use super::guard::guarded;
use super::sentencepiece::Scores;
use super::stand_ins::StandIns;
use crate::Result;

/// What the spelling of a special token means in a text.
#[derive(Clone, Copy)]
pub(super) enum Mode<'a> {
    /// It is text.
    Document,
    /// It is that token.
    Markup,
    /// It is that token, unless it is disguised.
    Chat(&'a StandIns),
}

/// A token, and the bytes of the text that it came from.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Span {
    pub id: u32,
    pub start: usize,
    pub end: usize,
}

pub(super) struct Pipeline {
    pub tokenizer: tokenizers::Tokenizer,
    /// If these are given they decide the merges, and the model is only a vocabulary.
    pub scores: Option<Scores>,
    /// Tokens that fill a GGUF vocabulary up, and have no text.
    pub unused: BTreeSet<u32>,
    /// The added tokens that structure a conversation, which a message must not produce.
    pub controls: BTreeMap<u32, String>,
    /// The tokenizer's added tokens, set to pass over the special ones.
    added_in_documents: AddedVocabulary,
}

impl Pipeline {
    pub fn new(tokenizer: tokenizers::Tokenizer, ends: &BTreeSet<u32>) -> Self {
        let mut added_in_documents = tokenizer.get_added_vocabulary().clone();
        added_in_documents.set_encode_special_tokens(true);
        let controls = added_tokens(&tokenizer)
            .into_iter()
            .filter(|(id, token)| token.special || ends.contains(id) || looks_special(&token.content))
            .map(|(id, token)| (id, token.content))
            .collect();
        Self { tokenizer, scores: None, unused: BTreeSet::new(), controls, added_in_documents }
    }

    /// Tokenizes `text` at once, which takes about a hundred times its size in memory.
    pub fn spans(&self, text: &str, mode: Mode) -> Result<Vec<Span>> {
        let encoding = guarded(|| {
            let added = match mode {
                Mode::Document => &self.added_in_documents,
                Mode::Markup | Mode::Chat(_) => self.tokenizer.get_added_vocabulary(),
            };
            let mut words = added.extract_and_normalize(self.tokenizer.get_normalizer(), text);
            if let Mode::Chat(stand_ins) = mode {
                self.require_spelled_out(&words, text)?;
                words.normalize(|part| {
                    part.map(|c| stand_ins.original(c).unwrap_or(c));
                    Ok(())
                })?;
            }
            if let Some(pre_tokenizer) = self.tokenizer.get_pre_tokenizer() {
                pre_tokenizer.pre_tokenize(&mut words)?;
            }
            words.tokenize(|word| self.tokenize_word(word.get()))?;
            words.into_encoding(None, 0, OffsetType::Byte)
        })?;
        let spans = encoding.get_ids().iter().zip(encoding.get_offsets());
        Ok(spans.map(|(&id, &(start, end))| Span { id, start, end }).collect())
    }

    /// Refuses a control token that only the normalizer made, as NFKC makes `<s>` of `＜s＞`.
    fn require_spelled_out(&self, words: &PreTokenizedString, text: &str) -> tokenizers::Result<()> {
        for (_, (start, end), tokens) in words.get_splits(OffsetReferential::Original, OffsetType::Byte) {
            let source = text.get(start..end).unwrap_or_default();
            let control = tokens.iter().flatten().find_map(|token| self.controls.get(&token.id));
            if let Some(control) = control.filter(|control| !source.contains(control.as_str())) {
                return Err(format!("the text {source:?} would be normalized to the control token {control:?}").into());
            }
        }
        Ok(())
    }

    /// The model's tokens for a word. Some vocabularies can merge text into a control token, which is taken apart.
    fn tokenize_word(&self, word: &str) -> tokenizers::Result<Vec<Token>> {
        let model = self.tokenizer.get_model();
        let merged = match &self.scores {
            Some(scores) => scores.tokenize(model, word),
            None => model.tokenize(word)?,
        };
        let mut tokens = Vec::with_capacity(merged.len());
        for token in merged {
            let (start, end) = token.offsets;
            let control = self.controls.get(&token.id).filter(|&spelling| word.get(start..end) == Some(spelling));
            let Some((last @ 1.., _)) = control.and_then(|spelling| spelling.char_indices().last()) else {
                tokens.push(token);
                continue;
            };
            for part in [start..start + last, start + last..end] {
                for mut token in self.tokenize_word(&word[part.clone()])? {
                    token.offsets = (part.start + token.offsets.0, part.start + token.offsets.1);
                    tokens.push(token);
                }
            }
        }
        Ok(tokens)
    }
}

/// Many vocabularies leave the `special` flag off tokens such as `<|user|>`, and Gemma 4's `<|channel>` and `<channel|>`.
fn looks_special(spelling: &str) -> bool {
    [("<|", ">"), ("<", "|>"), ("<｜", "｜>")]
        .iter()
        .any(|(open, close)| spelling.starts_with(open) && spelling.ends_with(close))
}

/// The added tokens by id. One that was added as special stays so, whatever it is added as later.
pub(super) fn added_tokens(tokenizer: &tokenizers::Tokenizer) -> BTreeMap<u32, AddedToken> {
    let added = tokenizer.get_added_vocabulary();
    let tokens = added.get_added_tokens_decoder().iter();
    tokens.map(|(&id, token)| (id, token.clone().special(added.is_special_token(&token.content)))).collect()
}

/// The pre-tokenizer's steps, in order.
pub(super) fn pre_tokenizer_steps(tokenizer: &tokenizers::Tokenizer) -> &[PreTokenizerWrapper] {
    match tokenizer.get_pre_tokenizer() {
        Some(PreTokenizerWrapper::Sequence(steps)) => steps.as_ref(),
        Some(step) => std::slice::from_ref(step),
        None => &[],
    }
}

/// Whether the vocabulary spells each byte as a printable character, as GPT-2's does.
pub(super) fn is_byte_level(tokenizer: &tokenizers::Tokenizer) -> bool {
    pre_tokenizer_steps(tokenizer).iter().any(|step| matches!(step, PreTokenizerWrapper::ByteLevel(_)))
}
