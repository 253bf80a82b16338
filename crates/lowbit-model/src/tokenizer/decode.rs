//! Tokens to text, a token at a time.
//!
//! The crate's own stream works on whole characters, so it stalls on bytes that are not UTF-8 and drops a leading
//! space. We ask it only what each token stands for.

use tokenizers::{Decoder as _, DecoderWrapper};

use super::guard::guarded;
use super::pipeline::{Pipeline, is_byte_level};

/// Turns a stream of tokens into text. A character that spans tokens is held back until it is whole.
pub struct Decoder<'a> {
    pipeline: &'a Pipeline,
    pending: Vec<u8>,
}

impl<'a> Decoder<'a> {
    pub(super) fn new(pipeline: &'a Pipeline) -> Self {
        Self { pipeline, pending: Vec::new() }
    }

    /// The text that `token` completes. A special token has none. Bytes that can never be UTF-8 become U+FFFD.
    pub fn push(&mut self, token: u32) -> String {
        self.pending.extend(bytes_of(self.pipeline, token).unwrap_or_default());
        let tail = self.pending.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let unfinished = str::from_utf8(tail).is_err_and(|e| e.error_len().is_none());
        let ready = self.pending.len() - if unfinished { tail.len() } else { 0 };
        String::from_utf8_lossy(self.pending.drain(..ready).as_slice()).into_owned()
    }

    /// What is left at the end of the stream: U+FFFD if it stopped inside a character.
    pub fn finish(self) -> String {
        String::from_utf8_lossy(&self.pending).into_owned()
    }
}

pub(super) fn bytes_of(pipeline: &Pipeline, id: u32) -> Option<Vec<u8>> {
    let tokenizer = &pipeline.tokenizer;
    let added = tokenizer.get_added_vocabulary();
    let added_token = added.get_added_tokens_decoder().get(&id);
    if pipeline.unused.contains(&id) || added_token.is_some_and(|token| added.is_special_token(&token.content)) {
        return None;
    }
    let token = tokenizer.id_to_token(id)?;
    if is_byte_level(tokenizer) || matches!(tokenizer.get_decoder(), Some(DecoderWrapper::ByteLevel(_))) {
        let bytes: Option<Vec<u8>> = token.chars().map(byte_spelled_as).collect();
        return Some(bytes.filter(|_| added_token.is_none()).unwrap_or_else(|| token.into()));
    }
    if let Some(byte) = fallback_byte(&token) {
        return Some(vec![byte]);
    }
    let text = match tokenizer.get_decoder() {
        Some(decoder) => decode_between_words(decoder, &token).unwrap_or(token),
        None => token.replace('▁', " "),
    };
    Some(text.into())
}

/// What `token` adds in the middle of a text. Decoders treat the first and the last token specially.
fn decode_between_words(decoder: &DecoderWrapper, token: &str) -> Option<String> {
    let decode =
        |tokens: &[&str]| guarded(|| decoder.decode(tokens.iter().map(|&token| token.to_owned()).collect())).ok();
    let without = decode(&["a", "z"])?;
    let with = decode(&["a", token, "z"])?;
    Some(with.strip_prefix('a')?.strip_suffix(without.strip_prefix('a')?)?.to_owned())
}

/// The byte that a token such as `<0x0A>` stands for.
pub(super) fn fallback_byte(token: &str) -> Option<u8> {
    let digits = token.strip_prefix("<0x")?.strip_suffix('>')?;
    u8::from_str_radix(digits, 16).ok().filter(|_| digits.len() == 2)
}

/// In a byte-level vocabulary, printable Latin-1 bytes stand for themselves. The others take the code points from
/// U+0100 on, in order.
fn byte_spelled_as(c: char) -> Option<u8> {
    let is_printable = |byte: &u8| matches!(byte, 33..=126 | 161..=172 | 174..=255);
    match u8::try_from(c) {
        Ok(byte) => Some(byte).filter(is_printable),
        Err(_) => (0..=255).filter(|byte| !is_printable(byte)).nth(c as usize - 0x100),
    }
}
