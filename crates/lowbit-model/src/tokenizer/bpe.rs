//! BPE by a list of merges, on the `tokenizers` crate's normalizers, splitters and model.

use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::normalizer::Range;
use tokenizers::{
    Model, NormalizedString, Normalizer, NormalizerWrapper, OffsetReferential, OffsetType, PreTokenizedString,
    PreTokenizer, PreTokenizerWrapper,
};

use super::vocabulary::Token;
use crate::{Error, Result};

/// How a vocabulary spells its tokens.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Alphabet {
    /// Each byte has a printable stand-in, as in GPT-2.
    Bytes,
    /// Characters stand for themselves, `▁` for a space and `<0x0A>` for a lone byte, as in SentencePiece.
    Characters,
}

/// What happens to text before it is merged.
pub(super) struct Pipeline {
    pub normalizer: Option<NormalizerWrapper>,
    pub splitter: Option<PreTokenizerWrapper>,
    pub whole_words: bool,
    pub alphabet: Alphabet,
}

impl Pipeline {
    pub fn steps(&self) -> &[PreTokenizerWrapper] {
        match &self.splitter {
            Some(PreTokenizerWrapper::Sequence(steps)) => steps.as_ref(),
            other => other.as_slice(),
        }
    }

    /// Whether a text gets a space in front, as SentencePiece gives it by default.
    pub fn prefixes_a_space(&self) -> Result<bool> {
        let words = self.words("a", true).map_err(failed)?;
        Ok(words
            .get_splits(OffsetReferential::Original, OffsetType::None)
            .first()
            .is_some_and(|w| w.0.starts_with('▁')))
    }

    fn words(&self, text: &str, at_start: bool) -> tokenizers::Result<PreTokenizedString> {
        // Some splitters treat only the very start of a text specially, and know it by an offset of zero.
        let shifted = || NormalizedString::from(format!(" {text}")).slice(Range::Original(1..));
        let mut text = if at_start { text.into() } else { shifted().unwrap_or_default() };
        if let Some(normalizer) = &self.normalizer {
            normalizer.normalize(&mut text)?;
        }
        let mut words = PreTokenizedString::from(text);
        if let Some(splitter) = &self.splitter {
            splitter.pre_tokenize(&mut words)?;
        }
        Ok(words)
    }
}

pub(super) struct Bpe {
    pipeline: Pipeline,
    model: BPE,
}

impl Bpe {
    pub fn new(
        tokens: Vec<Token>,
        merges: Vec<(String, String)>,
        pipeline: Pipeline,
        unknown: Option<u32>,
    ) -> Result<Self> {
        let fallback = pipeline.alphabet == Alphabet::Characters;
        let mut builder = BPE::builder().ignore_merges(pipeline.whole_words).byte_fallback(fallback).fuse_unk(true);
        let unknown = unknown.filter(|_| fallback);
        if let Some(id) = unknown {
            builder = builder.unk_token(tokens[id as usize].text.clone());
        }
        // Control tokens stay out, so that neither a merge nor a whole word can make one from text.
        let mut vocab = Vocab::with_capacity(tokens.len());
        let usable = tokens.into_iter().zip(0..).filter(|(token, id)| token.kind.is_text() || Some(*id) == unknown);
        vocab.extend(usable.map(|(token, id)| (token.text, id)));
        let mut merges = merges;
        merges
            .retain(|(a, b)| vocab.contains_key(a) && vocab.contains_key(b) && vocab.contains_key(&format!("{a}{b}")));
        Ok(Self { pipeline, model: builder.vocab_and_merges(vocab, merges).build().map_err(failed)? })
    }

    pub fn encode(&self, text: &str, at_start: bool, tokens: &mut Vec<u32>) -> Result<()> {
        let words = self.pipeline.words(text, at_start).map_err(failed)?;
        for (word, ..) in words.get_splits(OffsetReferential::Original, OffsetType::None) {
            tokens.extend(self.model.tokenize(word).map_err(failed)?.iter().map(|token| token.id));
        }
        Ok(())
    }
}

pub(super) fn failed(error: tokenizers::Error) -> Error {
    Error::Invalid(format!("tokenizer: {error}"))
}
