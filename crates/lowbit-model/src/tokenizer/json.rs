//! The vocabulary of a Hugging Face folder: `tokenizer.json` and the small files beside it.

use std::collections::HashSet;
use std::fmt;
use std::path::Path;

use lowbit_formats::gguf::Strings;
use serde::de::{self, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use tokenizers::{NormalizerWrapper, PreTokenizerWrapper};

use super::bpe::{Alphabet, Pipeline};
use super::vocabulary::{Algorithm, Kind, Markers, Merges, Token, Tokens, Trim, Vocabulary};
use crate::checkpoint::folder;
use crate::text::{read_json, read_optional_json, read_text};
use crate::{Error, Result};

#[derive(Deserialize)]
struct File {
    #[serde(default)]
    added_tokens: Vec<Added>,
    normalizer: Option<NormalizerWrapper>,
    pre_tokenizer: Option<PreTokenizerWrapper>,
    #[serde(default)]
    post_processor: Value,
    model: Model,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Added {
    id: usize,
    content: String,
    special: bool,
    lstrip: bool,
    rstrip: bool,
}

#[derive(Deserialize)]
struct Model {
    #[serde(deserialize_with = "visit")]
    vocab: Vocab,
    #[serde(deserialize_with = "visit")]
    merges: Merges,
    unk_token: Option<String>,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
    #[serde(default)]
    byte_fallback: bool,
    #[serde(default)]
    ignore_merges: bool,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Merge {
    Joined(String),
    Pair(String, String),
}

/// The ordinary tokens, in the file's order.
#[derive(Default)]
struct Vocab {
    texts: Strings,
    ids: Vec<usize>,
}

/// Fills a compact list an item at a time. A `String` for each would stay in the allocator's heap after it is freed.
fn visit<'de, D: Deserializer<'de>, T: Default + Visitor<'de, Value = T>>(input: D) -> Result<T, D::Error> {
    input.deserialize_any(T::default())
}

impl<'de> Visitor<'de> for Vocab {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a map of tokens to ids")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((text, id)) = map.next_entry::<String, _>()? {
            self.texts.push(&text);
            self.ids.push(id);
        }
        Ok(self)
    }
}

impl<'de> Visitor<'de> for Merges {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list of merges")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<Self, A::Error> {
        while let Some(merge) = list.next_element()? {
            match merge {
                Merge::Joined(merge) => self.push_spaced(&merge).map_err(de::Error::custom)?,
                Merge::Pair(left, right) => self.push(&left, &right),
            }
        }
        Ok(self)
    }
}

impl Vocabulary {
    /// Reads a folder's tokenizer, for a model with `size` rows in its embedding.
    pub(crate) fn from_folder(dir: &Path, size: usize) -> Result<Self> {
        let path = dir.join(folder::TOKENIZER);
        let File { added_tokens, normalizer, pre_tokenizer: splitter, post_processor, model } =
            read_json(&path).map_err(|error| other_algorithm(&path).unwrap_or(error))?;
        if [&model.continuing_subword_prefix, &model.end_of_word_suffix].into_iter().flatten().any(|s| !s.is_empty()) {
            return Err(Error::Unsupported("tokenizer: BPE with a subword prefix or an end-of-word suffix".into()));
        }

        let mut pipeline =
            Pipeline { normalizer, splitter, whole_words: model.ignore_merges, alphabet: Alphabet::Bytes };
        if model.byte_fallback {
            pipeline.alphabet = Alphabet::Characters;
        } else if !pipeline.steps().iter().any(|step| matches!(step, PreTokenizerWrapper::ByteLevel(_))) {
            return Err(Error::Unsupported("tokenizer: BPE that is neither byte-level nor has byte fallback".into()));
        }
        if let Some(fault) = inconsistency(&model) {
            return Err(Error::file(&path, fault));
        }
        let algorithm = Algorithm::Merges { merges: model.merges, pipeline: pipeline.into() };
        let mut tokens = list_tokens(&model.vocab, &added_tokens, size)?;

        let settings: Value = read_optional_json(&dir.join(folder::TOKENIZER_CONFIG))?;
        let mut markers = markers(dir, &tokens, &settings, &post_processor)?;
        markers.unknown = model.unk_token.and_then(|text| find(&tokens, &text));
        if let Some(unknown) = markers.unknown.filter(|_| model.byte_fallback) {
            tokens.kinds[unknown as usize] = Kind::Unknown;
        }
        Ok(Self { tokens, algorithm, markers, template: template(dir, &settings)? })
    }
}

/// The error for a well-formed file that is not BPE.
fn other_algorithm(path: &Path) -> Option<Error> {
    let file: Value = read_json(path).ok()?;
    let name = file["model"]["type"].as_str().filter(|&name| name != "BPE")?;
    Some(Error::Unsupported(format!("tokenizer {name:?}; only BPE is implemented")))
}

fn inconsistency(model: &Model) -> Option<String> {
    let mut known = HashSet::with_capacity(model.vocab.ids.len());
    if let Some(text) = model.vocab.texts.iter().find(|&text| !known.insert(text)) {
        return Some(format!("the token {text:?} is in the vocabulary twice"));
    }
    let [left, right, _] = model.merges.iter().find(|merge| !merge.iter().all(|text| known.contains(text)))?;
    Some(format!("the merge {:?} needs a token that is not in the vocabulary", (left, right)))
}

/// One token for each row of the embedding, which is often longer than the vocabulary.
fn list_tokens(vocab: &Vocab, added: &[Added], size: usize) -> Result<Tokens> {
    let ordinary = vocab.texts.iter().zip(&vocab.ids).map(|(text, &id)| {
        let token = Token::new(text, Kind::Byte);
        (id, if token.byte().is_some() { token } else { Token { kind: Kind::Normal, ..token } })
    });
    let added = added.iter().map(|added| {
        // Some vocabularies leave the flag off their `<|…|>` tokens.
        let control = added.special || (added.content.starts_with("<|") && added.content.ends_with("|>"));
        let kind = if control { Kind::Control } else { Kind::Word };
        (added.id, Token { text: &added.content, kind, trim: Trim { before: added.lstrip, after: added.rstrip } })
    });
    let mut by_id = vec![None; size];
    for (id, token) in ordinary.chain(added) {
        let outside = || Error::Invalid(format!("token {:?} has id {id}, but the model has {size} tokens", token.text));
        *by_id.get_mut(id).ok_or_else(outside)? = Some(token);
    }
    let mut tokens = Tokens::default();
    for (id, token) in by_id.into_iter().enumerate() {
        match token {
            Some(token) => tokens.push(token),
            None => tokens.push(Token::new(&format!("[PAD{id}]"), Kind::Unused)),
        }
    }
    Ok(tokens)
}

fn find(tokens: &Tokens, text: &str) -> Option<u32> {
    (0..).zip(tokens.iter()).find_map(|(id, token)| (token.text == text).then_some(id))
}

fn markers(dir: &Path, tokens: &Tokens, settings: &Value, post_processor: &Value) -> Result<Markers> {
    let config: Value = read_json(&dir.join(folder::CONFIG))?;
    let generation: Value = read_optional_json(&dir.join(folder::GENERATION_CONFIG))?;
    let named = |key: &str| find(tokens, settings[key].as_str().or(settings[key]["content"].as_str())?);
    let numbered = |key: &str| -> Vec<u32> {
        let values = [&generation[key], &config[key]].into_iter();
        let ids = values.flat_map(|value| value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice));
        // GPT-2's defaults stay in the configurations of models with smaller vocabularies.
        ids.filter_map(Value::as_u64).filter(|&id| id < tokens.len() as u64).map(|id| id as u32).collect()
    };

    let processors =
        post_processor["processors"].as_array().map_or(std::slice::from_ref(post_processor), Vec::as_slice);
    let prefix = processors.iter().find_map(|step| find(tokens, step["single"][0]["SpecialToken"]["id"].as_str()?));
    Ok(Markers::new(
        prefix.or_else(|| named("bos_token")).or_else(|| numbered("bos_token_id").first().copied()),
        settings["add_bos_token"].as_bool().unwrap_or(prefix.is_some()),
        named("eos_token").into_iter().chain(numbered("eos_token_id")),
        tokens,
    ))
}

fn template(dir: &Path, settings: &Value) -> Result<Option<String>> {
    let path = dir.join(folder::CHAT_TEMPLATE);
    if path.exists() {
        return read_text(&path).map(Some);
    }
    let source = match &settings["chat_template"] {
        Value::Array(named) => named.iter().find(|entry| entry["name"] == "default").map(|entry| &entry["template"]),
        single => Some(single),
    };
    Ok(source.and_then(Value::as_str).map(str::to_owned))
}
