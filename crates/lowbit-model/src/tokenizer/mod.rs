//! Text to tokens and back.
//!
//! The `tokenizers` crate does the cutting. This module builds one of its tokenizers from a [`folder`] or from a
//! [`gguf`] file, feeds it long texts in [`windows`], and keeps the text of a [`chat`] from becoming control tokens.

mod chat;
mod decode;
mod export;
mod folder;
mod gguf;
mod guard;
mod pipeline;
mod sentencepiece;
mod stages;
mod stand_ins;
mod windows;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;

pub use chat::{ChatOptions, Json, Message, Role};
pub use decode::Decoder;

use self::pipeline::{Mode, Pipeline};
use crate::Result;

/// A model's tokenizer and chat template.
pub struct Tokenizer {
    pipeline: Pipeline,
    /// What goes in front of every text: BOS or nothing, as a rule.
    prefix: Vec<u32>,
    /// What goes after every text.
    suffix: Vec<u32>,
    /// The id that the model's files give for BOS, whether or not a text gets it.
    stated_bos: Option<u32>,
    /// The tokens that end a text or a turn.
    ends: BTreeSet<u32>,
    /// Spellings by names such as `bos_token`, which a template has as variables.
    special_tokens: BTreeMap<String, String>,
    /// Jinja sources by name. Most models have just `default`.
    templates: BTreeMap<String, String>,
    /// Whether a chat gets the prefix if its template leaves that out, as it does in llama.cpp.
    prefixes_chats: bool,
}

impl Tokenizer {
    /// The tokens of a document, in which the spelling of a special token is ordinary text.
    ///
    /// They start with [`bos`](Self::bos), and end with EOS, if the model asks for that.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let tokens = self.encode_bare(text, Mode::Document)?;
        Ok([self.prefix.as_slice(), &tokens, &self.suffix].concat())
    }

    /// As [`encode`](Self::encode), but the spelling of a special token gives that token. BOS is not added to a text
    /// that spells it out.
    pub fn encode_with_controls(&self, text: &str) -> Result<Vec<u32>> {
        let mut tokens = self.with_prefix(self.encode_bare(text, Mode::Markup)?);
        tokens.extend(&self.suffix);
        Ok(tokens)
    }

    /// A decoder for text that goes on from a prompt, so a leading space is kept.
    pub fn decoder(&self) -> Decoder<'_> {
        Decoder::new(&self.pipeline)
    }

    /// The token that the model wants in front of every sequence, if any.
    pub fn bos(&self) -> Option<u32> {
        self.prefix.first().copied()
    }

    /// Whether the model ends a text or its turn with `token`.
    pub fn is_end(&self, token: u32) -> bool {
        self.ends.contains(&token)
    }

    /// The tokens with which the model ends a text or its turn.
    pub fn end_tokens(&self) -> impl Iterator<Item = u32> {
        self.ends.iter().copied()
    }

    /// The bytes that `token` adds to a text. A special token has none.
    pub fn token_bytes(&self, token: u32) -> Option<Vec<u8>> {
        decode::bytes_of(&self.pipeline, token)
    }

    /// How the vocabulary spells `token`.
    pub fn spelling(&self, token: u32) -> Option<String> {
        self.pipeline.tokenizer.id_to_token(token)
    }

    pub(crate) fn token_id(&self, spelling: &str) -> Option<u32> {
        self.pipeline.tokenizer.token_to_id(spelling)
    }

    /// The first `limit` tokens of a document that comes in pieces. No more of it is read than they need.
    pub(crate) fn encode_start(
        &self,
        pieces: &mut dyn Iterator<Item = Result<String>>,
        limit: usize,
    ) -> Result<Vec<u32>> {
        let mut tokens = self.prefix.clone();
        windows::encode(&self.pipeline, pieces, Mode::Document, &mut |token| {
            tokens.push(token);
            if tokens.len() < limit { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;
        Ok(tokens)
    }

    /// The tokens of `text` alone, without the prefix and the suffix.
    fn encode_bare(&self, text: &str, mode: Mode) -> Result<Vec<u32>> {
        let mut tokens = Vec::new();
        windows::encode(&self.pipeline, &mut crate::text::pieces(text), mode, &mut |token| {
            tokens.push(token);
            ControlFlow::Continue(())
        })?;
        Ok(tokens)
    }

    fn with_prefix(&self, tokens: Vec<u32>) -> Vec<u32> {
        if tokens.starts_with(&self.prefix) { tokens } else { [self.prefix.as_slice(), &tokens].concat() }
    }
}
