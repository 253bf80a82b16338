//! The vocabulary as a GGUF file's `tokenizer.*` keys.

use std::collections::HashMap;

use lowbit_formats::gguf::{Metadata, Strings};

use super::bpe::{Alphabet, Pipeline};
use super::splits::{self, Rule};
use super::vocabulary::{Algorithm, Kind, Markers, Merges, Token, Tokens, Vocabulary};
use crate::{Error, Result};

const MODEL: &str = "tokenizer.ggml.model";
const PRE: &str = "tokenizer.ggml.pre";
const TOKENS: &str = "tokenizer.ggml.tokens";
const KINDS: &str = "tokenizer.ggml.token_type";
const MERGES: &str = "tokenizer.ggml.merges";
const SCORES: &str = "tokenizer.ggml.scores";
const SPACE_PREFIX: &str = "tokenizer.ggml.add_space_prefix";
const ADD_BOS: &str = "tokenizer.ggml.add_bos_token";
const BOS: &str = "tokenizer.ggml.bos_token_id";
const UNKNOWN: &str = "tokenizer.ggml.unknown_token_id";
const ENDS: [&str; 3] = ["tokenizer.ggml.eos_token_id", "tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id"];
const TEMPLATE: &str = "tokenizer.chat_template";

impl Vocabulary {
    /// Reads a file's tokenizer, for a model with `size` rows in its embedding.
    pub(crate) fn from_gguf(metadata: &Metadata, size: usize) -> Result<Self> {
        let scored = match metadata.get(MODEL)? {
            "llama" => true,
            "gpt2" => false,
            other => {
                let known = "SentencePiece (llama) and byte-level BPE (gpt2) are implemented";
                return Err(Error::Unsupported(format!("tokenizer {other:?}; {known}")));
            }
        };
        let tokens = read_tokens(metadata, size)?;
        let (algorithm, add_bos) = if scored {
            let scores = one_each(SCORES, metadata.get::<&[f32]>(SCORES)?, tokens.len())?.to_vec();
            (Algorithm::Scores { scores, space_prefix: metadata.optional(SPACE_PREFIX)?.unwrap_or(true) }, true)
        } else {
            let rule = Rule::named(metadata.get(PRE)?)?;
            let mut merges = Merges::default();
            metadata.get::<&Strings>(MERGES)?.iter().try_for_each(|merge| merges.push_spaced(merge))?;
            (Algorithm::Merges { merges, pipeline: rule.pipeline()?.into() }, rule.add_bos)
        };

        // SentencePiece fixes the first three ids, so a file need not state them.
        let id = |key: &str, fixed: Option<u32>| match metadata.optional(key)?.or(fixed.filter(|_| scored)) {
            Some(id) if id as usize >= tokens.len() => {
                Err(Error::Invalid(format!("{key} is {id}, but there are {} tokens", tokens.len())))
            }
            id => Ok(id),
        };
        let ends = [id(ENDS[0], Some(2))?, id(ENDS[1], None)?, id(ENDS[2], None)?].into_iter().flatten();
        let mut markers =
            Markers::new(id(BOS, Some(1))?, metadata.optional(ADD_BOS)?.unwrap_or(add_bos), ends, &tokens);
        markers.unknown = id(UNKNOWN, Some(0))?;
        Ok(Self { tokens, algorithm, markers, template: metadata.optional::<&str>(TEMPLATE)?.map(str::to_owned) })
    }

    pub(crate) fn write_gguf(self, metadata: &mut Metadata) -> Result<()> {
        let Self { tokens, algorithm, markers, template } = self;
        let mut write_scored = |scores: Vec<f32>, space_prefix: bool| {
            metadata.insert(MODEL, "llama");
            metadata.insert(SCORES, scores);
            metadata.insert(SPACE_PREFIX, space_prefix);
        };
        match algorithm {
            Algorithm::Scores { scores, space_prefix } => write_scored(scores, space_prefix),
            Algorithm::Merges { merges, pipeline } if pipeline.alphabet == Alphabet::Characters => {
                write_scored(scores_from_ranks(&tokens, &merges), pipeline.prefixes_a_space()?)
            }
            Algorithm::Merges { merges, pipeline } => {
                metadata.insert(MODEL, "gpt2");
                metadata.insert(PRE, splits::name_of(&pipeline).ok_or_else(|| unnamed(&pipeline))?);
                metadata.insert(MERGES, merges.iter().map(|[a, b, _]| format!("{a} {b}")).collect::<Strings>());
            }
        }
        metadata.insert(KINDS, tokens.iter().map(|token| token.kind as i32).collect::<Vec<_>>());
        metadata.insert(TOKENS, tokens.texts);
        metadata.insert(ADD_BOS, markers.add_bos);
        let ends = ENDS.into_iter().zip(markers.ends);
        for (key, id) in
            markers.bos.map(|id| (BOS, id)).into_iter().chain(ends).chain(markers.unknown.map(|id| (UNKNOWN, id)))
        {
            metadata.insert(key, id);
        }
        template.into_iter().for_each(|template| metadata.insert(TEMPLATE, template));
        Ok(())
    }
}

fn read_tokens(metadata: &Metadata, size: usize) -> Result<Tokens> {
    let texts = metadata.get::<&Strings>(TOKENS)?.iter();
    if texts.len() > size {
        return Err(Error::Invalid(format!("the tokenizer has {} tokens, but the embedding {size}", texts.len())));
    }
    let kinds = metadata.optional::<&[i32]>(KINDS)?.map(|kinds| one_each(KINDS, kinds, texts.len())).transpose()?;
    let kind = |id: usize| match kinds {
        Some(kinds) => Kind::ALL.into_iter().find(|&kind| kind as i32 == kinds[id]).unwrap_or(Kind::Unused),
        None => Kind::Normal,
    };
    let mut tokens = Tokens::default();
    texts.enumerate().for_each(|(id, text)| tokens.push(Token::new(text, kind(id))));
    Ok(tokens)
}

fn one_each<'a, T>(key: &str, values: &'a [T], tokens: usize) -> Result<&'a [T]> {
    let uneven = || Error::Invalid(format!("{key} has {} entries for {tokens} tokens", values.len()));
    (values.len() == tokens).then_some(values).ok_or_else(uneven)
}

/// Scores that order the joins as the merges do: the earlier a token is first made, the higher.
fn scores_from_ranks(tokens: &Tokens, merges: &Merges) -> Vec<f32> {
    let mut ranks = HashMap::new();
    merges.iter().enumerate().for_each(|(rank, [.., joined])| _ = ranks.entry(joined).or_insert(rank));
    tokens.iter().map(|token| -(ranks.get(token.text).copied().unwrap_or(merges.iter().len()) as f32)).collect()
}

fn unnamed(pipeline: &Pipeline) -> Error {
    let splitter = serde_json::to_string(&pipeline.splitter).unwrap_or_default();
    Error::Unsupported(format!("pre-tokenizer for a GGUF file, which can only name one: {splitter}"))
}
