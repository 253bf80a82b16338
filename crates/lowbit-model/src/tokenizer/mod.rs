//! Text to tokens and back.
//!
//! Text is first cut at the tokens that are matched by their spelling, such as `<|im_end|>`. What lies between goes to
//! the model's algorithm: BPE by a list of merges, or SentencePiece's merging by score.

mod bpe;
mod chat;
mod decode;
mod gguf;
mod json;
mod literals;
mod pieces;
mod sentencepiece;
mod splits;
mod vocabulary;

pub use chat::{Message, Role};
pub use decode::Decoder;
pub(crate) use vocabulary::Vocabulary;

use self::bpe::Bpe;
use self::literals::{Literals, Piece};
use self::pieces::Pieces;
use self::sentencepiece::SentencePiece;
use self::vocabulary::{Algorithm, Kind, Markers};
use crate::Result;

/// A model's tokenizer and chat template.
pub struct Tokenizer {
    encoder: Encoder,
    /// Tokens that structure a conversation, and that a user's text must not produce.
    controls: Literals,
    /// Tokens added to the vocabulary as words, which any text may hold.
    words: Literals,
    spellings: decode::Spellings,
    markers: Markers,
    template: Option<chat::Template>,
}

enum Encoder {
    Bpe(Box<Bpe>),
    SentencePiece(SentencePiece),
}

impl Tokenizer {
    pub(crate) fn new(vocabulary: Vocabulary) -> Result<Self> {
        let controls = Literals::new(&vocabulary, &[Kind::Control, Kind::Unknown])?;
        let words = Literals::new(&vocabulary, &[Kind::Word])?;
        let spellings = decode::Spellings::new(&vocabulary);
        let template = chat::Template::new(&vocabulary);
        let Vocabulary { tokens, algorithm, markers, .. } = vocabulary;
        let pieces = Pieces::new(tokens, markers.unknown);
        let encoder = match algorithm {
            Algorithm::Merges { merges, pipeline } => Encoder::Bpe(Bpe::new(pieces, &merges, *pipeline).into()),
            Algorithm::Scores { scores, space_prefix } => {
                Encoder::SentencePiece(SentencePiece::new(pieces, &scores, space_prefix))
            }
        };
        Ok(Self { encoder, controls, words, spellings, markers, template })
    }

    /// The tokens of a document, in which the spelling of a control token is ordinary text.
    ///
    /// They start with [`bos`](Self::bos) if the model asks for it.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let mut tokens = Vec::from_iter(self.bos());
        self.append_text(text, true, &mut tokens)?;
        Ok(tokens)
    }

    /// As [`encode`](Self::encode), but the spelling of a control token gives that token.
    pub fn encode_with_controls(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_markup(text, str::to_owned)
    }

    /// A decoder for text that goes on from a prompt, so a leading space is kept.
    pub fn decoder(&self) -> Decoder<'_> {
        Decoder::new(&self.spellings)
    }

    /// The token that the model wants in front of every sequence, if any.
    pub fn bos(&self) -> Option<u32> {
        self.markers.bos.filter(|_| self.markers.add_bos)
    }

    /// Whether the model ends a text or its turn with `token`.
    pub fn is_end(&self, token: u32) -> bool {
        self.markers.ends.contains(&token)
    }

    /// Cuts `text` at its control tokens and encodes the stretches between them, each after `restore`.
    fn encode_markup(&self, text: &str, restore: impl Fn(&str) -> String) -> Result<Vec<u32>> {
        let pieces = self.controls.split(text);
        let spelled_out = matches!(pieces.first(), Some(&Piece::Token(first)) if Some(first) == self.bos());
        let mut tokens = Vec::from_iter(self.bos().filter(|_| !spelled_out));
        for (index, piece) in pieces.into_iter().enumerate() {
            match piece {
                Piece::Token(token) => tokens.push(token),
                Piece::Text(text) => self.append_text(&restore(text), index == 0, &mut tokens)?,
            }
        }
        Ok(tokens)
    }

    fn append_text(&self, text: &str, at_start: bool, tokens: &mut Vec<u32>) -> Result<()> {
        for (index, piece) in self.words.split(text).into_iter().enumerate() {
            match (piece, &self.encoder) {
                (Piece::Token(token), _) => tokens.push(token),
                (Piece::Text(text), Encoder::Bpe(bpe)) => bpe.encode(text, at_start && index == 0, tokens)?,
                (Piece::Text(text), Encoder::SentencePiece(model)) => model.encode(text, tokens),
            }
        }
        Ok(())
    }
}
