//! A model's name on the hub.

use std::path::Path;

use crate::folder::is_plain;

/// `OWNER/NAME[:QUANT][@REVISION]`.
#[derive(Clone, Copy)]
pub(super) struct ModelName<'a> {
    /// `OWNER/NAME`.
    pub repository: &'a str,
    pub quant: Option<&'a str>,
    /// A branch, a tag or a commit.
    pub revision: &'a str,
}

impl<'a> ModelName<'a> {
    /// None if `text`, which is no path that exists, reads as a mistyped one.
    pub fn parse(text: &'a str) -> Option<Self> {
        let (rest, revision) = text.split_once('@').unwrap_or((text, "main"));
        let (repository, quant) = rest.split_once(':').map_or((rest, None), |(name, quant)| (name, Some(quant)));
        let (owner, model) = repository.split_once('/')?;
        let is_file = [".gguf", ".safetensors"].iter().any(|suffix| repository.to_lowercase().ends_with(suffix));
        let is_safe = [owner, model].into_iter().chain(quant).all(is_plain) && is_plain_path(revision);
        (is_safe && !is_file && !Path::new(owner).is_dir()).then_some(Self { repository, quant, revision })
    }
}

pub(super) fn is_plain_path(path: &str) -> bool {
    path.split('/').all(is_plain)
}

/// Whether `text` is a hash of this many hexadecimal digits.
pub(super) fn is_hash(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}
