//! Text and JSON files, read the same however an editor saved them.

use std::path::Path;

use serde::de::DeserializeOwned;

use crate::{Error, Result};

/// Reads a file by [`decode_text`].
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = std::fs::read(path).map_err(|e| Error::file(path, e))?;
    decode(bytes).map_err(|cause| Error::file(path, cause))
}

/// Takes UTF-8, or UTF-16 with a byte-order mark. The mark is dropped and every line ends in `\n`.
pub fn decode_text(bytes: Vec<u8>) -> Result<String> {
    decode(bytes).map_err(Error::Argument)
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&read_text(path)?).map_err(|e| Error::file(path, e))
}

/// As [`read_json`], for a file that a model may lack.
pub(crate) fn read_optional_json<T: DeserializeOwned + Default>(path: &Path) -> Result<T> {
    if path.exists() { read_json(path) } else { Ok(T::default()) }
}

fn decode(bytes: Vec<u8>) -> Result<String, String> {
    let mut text = match bytes.as_slice() {
        [0xff, 0xfe, units @ ..] => from_utf16(units, u16::from_le_bytes)?,
        [0xfe, 0xff, units @ ..] => from_utf16(units, u16::from_be_bytes)?,
        _ => String::from_utf8(bytes).map_err(|e| {
            let line = 1 + e.as_bytes()[..e.utf8_error().valid_up_to()].iter().filter(|&&b| b == b'\n').count();
            format!("line {line} is not UTF-8; save the file as UTF-8")
        })?,
    };
    if text.contains('\0') {
        return Err("holds NUL bytes, so it is not UTF-8 text; save the file as UTF-8".into());
    }
    if text.starts_with('\u{feff}') {
        text.remove(0);
    }
    Ok(if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text })
}

fn from_utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, String> {
    let (units, rest) = bytes.as_chunks();
    let text: Result<String, _> = char::decode_utf16(units.iter().copied().map(unit)).collect();
    text.ok().filter(|_| rest.is_empty()).ok_or_else(|| "starts as UTF-16 but is not valid UTF-16".into())
}

#[cfg(test)]
mod tests {
    use super::decode;

    #[test]
    fn marks_and_line_ends_do_not_change_the_text() {
        let utf16 = |unit: fn(u16) -> [u8; 2]| "\u{feff}é\r\nb\r\n".encode_utf16().flat_map(unit).collect();
        for saved in ["\u{feff}é\r\nb\r\n".into(), "é\rb\r".into(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)]
        {
            assert_eq!(decode(saved).unwrap(), "é\nb\n");
        }
    }

    #[test]
    fn another_encoding_is_refused_with_its_line() {
        assert!(decode(b"a\ncaf\xe9".to_vec()).unwrap_err().contains("line 2"));
        assert!(decode(b"a\0b\0".to_vec()).unwrap_err().contains("NUL"));
    }
}
