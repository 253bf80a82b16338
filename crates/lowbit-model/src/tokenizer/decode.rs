//! Tokens to text, a token at a time.

use super::bpe::Alphabet;
use super::vocabulary::{Kind, Vocabulary};

/// The bytes of every token, end to end. Control tokens have none.
pub(super) struct Spellings {
    bytes: Vec<u8>,
    bounds: Vec<usize>,
}

impl Spellings {
    pub fn new(vocabulary: &Vocabulary) -> Self {
        let stood_for = bytes_by_stand_in();
        let (mut bytes, mut bounds) = (Vec::new(), vec![0]);
        for token in vocabulary.tokens.iter() {
            match (token.kind, vocabulary.alphabet()) {
                (Kind::Word, _) => bytes.extend(token.text.bytes()),
                (Kind::Byte, _) => bytes.extend(token.byte()),
                (Kind::Normal, Alphabet::Characters) => bytes.extend(token.text.replace('▁', " ").bytes()),
                (Kind::Normal, Alphabet::Bytes) => {
                    let mapped = token.text.chars().map(|c| stood_for.get(c as usize).copied().flatten());
                    bytes.extend(mapped.collect::<Option<Vec<u8>>>().unwrap_or_else(|| token.text.into()));
                }
                (Kind::Control | Kind::Unknown | Kind::Unused, _) => {}
            }
            bounds.push(bytes.len());
        }
        Self { bytes, bounds }
    }

    fn get(&self, token: u32) -> &[u8] {
        match self.bounds.get(token as usize..) {
            Some(&[start, end, ..]) => &self.bytes[start..end],
            _ => &[],
        }
    }
}

/// Printable Latin-1 bytes stand for themselves, and the others take the code points from U+0100 on, in order.
fn bytes_by_stand_in() -> Vec<Option<u8>> {
    let printable = |byte: &u8| matches!(byte, 33..=126 | 161..=172 | 174..=255);
    let themselves = (0..=255).map(|byte| Some(byte).filter(printable));
    themselves.chain((0..=255).filter(|byte| !printable(byte)).map(Some)).collect()
}

/// Turns a stream of tokens into text. A character that spans tokens is held back until it is whole.
pub struct Decoder<'a> {
    spellings: &'a Spellings,
    pending: Vec<u8>,
}

impl<'a> Decoder<'a> {
    pub(super) fn new(spellings: &'a Spellings) -> Self {
        Self { spellings, pending: Vec::new() }
    }

    /// The text that `token` completes. Bytes that can never be UTF-8 become U+FFFD.
    pub fn push(&mut self, token: u32) -> String {
        self.pending.extend(self.spellings.get(token));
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
