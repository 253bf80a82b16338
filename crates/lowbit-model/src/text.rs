//! Text and JSON files, read the same however an editor saved them.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use encoding_rs::{Decoder, DecoderResult, UTF_8};
use serde::de::DeserializeOwned;

use crate::{Error, Result};

/// The most bytes that are read for one piece of a text.
const PIECE_BYTES: usize = 8 << 10;

/// The pieces of a text that is UTF-8, or UTF-16 with a byte-order mark. The mark is dropped, and every line ends in
/// `\n`.
pub struct TextReader<R = File> {
    name: PathBuf,
    input: BufReader<R>,
    /// None once the text has ended or failed.
    decoder: Option<Decoder>,
    line: usize,
    after_carriage_return: bool,
}

impl TextReader {
    /// Opens a file, and reads nothing yet.
    pub fn open(path: &Path) -> Result<Self> {
        Ok(Self::new(File::open(path).map_err(|e| Error::file(path, e))?, path))
    }
}

impl<R: Read> TextReader<R> {
    /// Reads `input`, which errors call `name`.
    pub fn new(input: R, name: impl Into<PathBuf>) -> Self {
        let input = BufReader::with_capacity(PIECE_BYTES, input);
        Self { name: name.into(), input, decoder: Some(UTF_8.new_decoder()), line: 1, after_carriage_return: false }
    }

    fn read_piece(&mut self, mut decoder: Decoder) -> io::Result<String> {
        let bytes = self.input.fill_buf()?;
        let is_last = bytes.is_empty();
        let capacity = decoder.max_utf8_buffer_length_without_replacement(bytes.len());
        let mut decoded = String::with_capacity(capacity.unwrap_or_default());
        let (result, read) = decoder.decode_to_string_without_replacement(bytes, &mut decoded, is_last);
        self.input.consume(read);

        let rest = decoded.strip_prefix('\n').filter(|_| self.after_carriage_return).unwrap_or(&decoded);
        let piece = rest.replace("\r\n", "\n").replace('\r', "\n");
        if !decoded.is_empty() {
            self.after_carriage_return = decoded.ends_with('\r');
        }
        self.line += piece.matches('\n').count();
        if piece.contains('\0') {
            return Err(io::Error::other("holds NUL bytes, so it is not UTF-8 text; save the file as UTF-8"));
        }
        if let DecoderResult::Malformed(..) = result {
            let (line, encoding) = (self.line, decoder.encoding().name());
            return Err(io::Error::other(format!("line {line} is not {encoding}; save the file as UTF-8")));
        }
        self.decoder = (!is_last).then_some(decoder);
        Ok(piece)
    }
}

impl<R: Read> Iterator for TextReader<R> {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Self::Item> {
        let decoder = self.decoder.take()?;
        Some(self.read_piece(decoder).map_err(|cause| Error::file(&self.name, cause)))
    }
}

/// A text that is in memory, in pieces like those of a [`TextReader`].
pub(crate) fn pieces(mut text: &str) -> impl Iterator<Item = Result<String>> {
    std::iter::from_fn(move || {
        let piece;
        (piece, text) = text.split_at(text.floor_char_boundary(PIECE_BYTES));
        (!piece.is_empty()).then(|| Ok(piece.to_owned()))
    })
}

/// Reads a whole file as a [`TextReader`] does.
pub fn read_text(path: &Path) -> Result<String> {
    TextReader::open(path)?.collect()
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&read_text(path)?).map_err(|e| Error::file(path, e))
}

/// As [`read_json`], for a file that a model may lack.
pub(crate) fn read_optional_json<T: DeserializeOwned + Default>(path: &Path) -> Result<T> {
    if path.exists() { read_json(path) } else { Ok(T::default()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reads `bytes` in two parts, which meet at `cut`.
    fn decode(bytes: &[u8], cut: usize) -> Result<String> {
        TextReader::new(bytes[..cut].chain(&bytes[cut..]), "text").collect()
    }

    #[test]
    fn marks_and_line_ends_do_not_change_the_text_wherever_a_piece_ends() {
        let marked = "\u{feff}é\r\n😀\r\n";
        let utf16 = |unit: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(unit).collect::<Vec<u8>>();
        for saved in [marked.into(), "é\r😀\r".into(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
            for cut in 0..saved.len() {
                assert_eq!(decode(&saved, cut).unwrap(), "é\n😀\n");
            }
        }
    }

    #[test]
    fn another_encoding_is_refused_with_its_line() {
        for (bytes, cause) in [(&b"a\ncaf\xe9"[..], "line 2"), (b"a\0b\0", "NUL"), (b"\xff\xfea", "UTF-16")] {
            assert!(decode(bytes, 1).unwrap_err().to_string().contains(cause));
        }
    }
}
