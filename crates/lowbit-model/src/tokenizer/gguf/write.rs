//! A folder's tokenizer as a GGUF file's keys.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use lowbit_formats::gguf::{Metadata, Strings};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokenizers::models::bpe::{BPE, Merges};
use tokenizers::{AddedToken, ModelWrapper};

use super::read::{Keys, sentencepiece_normalizer};
use super::splits::Rule;
use super::*;
use crate::Result;
use crate::tokenizer::chat::DEFAULT_TEMPLATE;
use crate::tokenizer::decode::fallback_byte;
use crate::tokenizer::guard::invalid;
use crate::tokenizer::pipeline::{Mode, added_tokens, is_byte_level, pre_tokenizer_steps};
use crate::tokenizer::stages::BpeOptions;
use crate::tokenizer::{ChatOptions, Message, Role, Tokenizer};

/// A value of `tokenizer.ggml.pre` that llama.cpp refuses. Without the key it would guess, and cut text wrongly.
const NAMELESS: &str = "lowbit";

/// The markers in Gemma 4's replies, which llama.cpp must print in order to parse them.
const GEMMA4_MARKERS: [&str; 5] = ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|\"|>"];

impl Tokenizer {
    /// Writes a folder's tokenizer, for a model with `size` rows in its embedding, so that
    /// [`from_gguf`](Self::from_gguf) gives it back. Returns a sentence for each thing that llama.cpp will do otherwise.
    pub(crate) fn write_gguf(&self, size: usize, metadata: &mut Metadata) -> Result<Vec<String>> {
        let mut writer = Writer { source: self, inner: &self.pipeline.tokenizer, size, metadata, caveats: Vec::new() };
        writer.tokens();
        writer.model()?;
        writer.marker_ids();
        writer.templates();
        writer.keep_attributes()?;
        writer.keep_markers()?;
        Ok(writer.caveats)
    }

    /// What [`write_gguf`](Self::write_gguf) said of a file that has keys of our own. It holds for a copy of them too.
    pub(crate) fn gguf_caveats(metadata: &Metadata, size: usize) -> Result<Vec<String>> {
        if !metadata.iter().any(|(key, _)| key.starts_with(extra::PREFIX)) {
            return Ok(Vec::new());
        }
        Self::from_gguf(metadata, size)?.write_gguf(size, &mut Metadata::default())
    }
}

struct Writer<'a> {
    source: &'a Tokenizer,
    inner: &'a tokenizers::Tokenizer,
    size: usize,
    metadata: &'a mut Metadata,
    caveats: Vec<String>,
}

impl Writer<'_> {
    fn keep(&mut self, key: &str, value: impl Serialize) -> Result<()> {
        self.metadata.insert(key, serde_json::to_string(&value).map_err(invalid)?);
        Ok(())
    }

    fn caveat(&mut self, what_llama_cpp_does: &str) {
        self.caveats.push(format!("llama.cpp {what_llama_cpp_does}."));
    }

    /// A caveat about these tokens, if there are any. They take the place of `{}`.
    fn caveat_about(&mut self, ids: impl IntoIterator<Item = u32>, what_llama_cpp_does: &str) {
        const SHOWN: usize = 4;
        let mut names: Vec<_> = ids.into_iter().map(|id| format!("{:?}", self.spelling(id))).collect();
        if names.len() > SHOWN {
            let more = format!("and {} more", names.len() - SHOWN);
            names.splice(SHOWN.., [more]);
        }
        if !names.is_empty() {
            self.caveat(&what_llama_cpp_does.replace("{}", &names.join(", ")));
        }
    }

    fn spelling(&self, id: u32) -> String {
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder().get(&id);
        let spelling = added.map(|token| token.content.clone()).or_else(|| self.inner.id_to_token(id));
        spelling.unwrap_or_else(|| format!("[PAD{id}]"))
    }

    fn named_id(&self, name: &str) -> Option<u32> {
        self.inner.token_to_id(self.source.special_tokens.get(name)?).filter(|&id| (id as usize) < self.size)
    }

    /// One token for each row of the embedding, which is often longer than the vocabulary.
    fn tokens(&mut self) {
        let added = added_tokens(self.inner);
        let has_byte_tokens = !is_byte_level(self.inner);
        let unknown = self.named_id("unk_token").filter(|_| has_byte_tokens);
        let token_type = |id: u32| match self.inner.id_to_token(id) {
            None => TokenType::Unused,
            Some(_) if Some(id) == unknown => TokenType::Unknown,
            Some(token) if GEMMA4_MARKERS.contains(&&*token) && added.contains_key(&id) => TokenType::UserDefined,
            Some(_) if self.source.pipeline.controls.contains_key(&id) => TokenType::Control,
            // Gemma adds its runs of spaces. llama.cpp would print those as they are spelled.
            Some(token) if has_byte_tokens && token.chars().all(|c| c == '▁') => TokenType::Normal,
            Some(_) if added.contains_key(&id) => TokenType::UserDefined,
            Some(token) if has_byte_tokens && fallback_byte(&token).is_some() => TokenType::Byte,
            Some(_) => TokenType::Normal,
        };
        let ids = 0..self.size as u32;
        let types: Vec<_> = ids.clone().map(|id| token_type(id) as i32).collect();
        let tokens: Strings = ids.map(|id| self.spelling(id)).collect();
        self.metadata.insert(TOKENS, tokens);
        self.metadata.insert(TOKEN_TYPES, types);
    }

    /// The model, and the stages around it.
    fn model(&mut self) -> Result<()> {
        let ModelWrapper::BPE(model) = self.inner.get_model() else { return self.nameless_model(None) };
        let merges = merges_of(model)?;
        let options = BpeOptions::of(model);
        let has_spaces = merges.iter().any(|(left, right)| left.contains(' ') || right.contains(' '));
        if has_spaces || options.continuing_subword_prefix.is_some() || options.end_of_word_suffix.is_some() {
            return self.nameless_model(None);
        }
        self.metadata.insert(MERGES, merges.iter().map(|(left, right)| format!("{left} {right}")).collect::<Strings>());
        if model.byte_fallback && !is_byte_level(self.inner) {
            return self.sentencepiece_model(options, &merges);
        }
        let Some(rule) = Rule::matching(pre_tokenizer_steps(self.inner), model.ignore_merges) else {
            return self.nameless_model(Some(options));
        };
        self.metadata.insert(MODEL, "gpt2");
        self.metadata.insert(PRE, rule.name());
        if rule.original.is_some() {
            self.caveat("will not cut a word where the case of a letter outside ASCII changes, as this tokenizer does");
            self.keep(extra::PRE_TOKENIZER, self.inner.get_pre_tokenizer())?;
        }
        let has_other_words = rule.ignore_merges != model.ignore_merges;
        if has_other_words {
            self.caveat("will differ on a word that is a token, if the merges do not lead to that token");
        }
        if options.unk_token.is_some() || options.byte_fallback.is_some() || has_other_words {
            self.keep(extra::BPE, options)?;
        }
        if let Some(normalizer) = self.inner.get_normalizer() {
            let name = json!(normalizer)["type"].as_str().unwrap_or_default().to_owned();
            self.caveat(&format!("will skip the {name} normalizer, so text that it changes will get other tokens"));
            self.keep(extra::NORMALIZER, normalizer)?;
        }
        Ok(())
    }

    /// A tokenizer that GGUF cannot name. Without `options`, the standard keys cannot hold its model either.
    fn nameless_model(&mut self, options: Option<BpeOptions>) -> Result<()> {
        self.metadata.insert(MODEL, "gpt2");
        self.metadata.insert(PRE, NAMELESS);
        self.caveat("will not load the file, because lowbit knows no GGUF name for this tokenizer's way to cut text");
        match options {
            Some(options) => self.keep(extra::BPE, options)?,
            None => self.keep(extra::MODEL, self.inner.get_model())?,
        }
        self.keep_stages()
    }

    fn sentencepiece_model(&mut self, options: BpeOptions, merges: &Merges) -> Result<()> {
        // The earlier a token is first made, the higher is its score.
        let mut ranks = HashMap::new();
        for (rank, (left, right)) in merges.iter().enumerate() {
            ranks.entry(format!("{left}{right}")).or_insert(rank);
        }
        let score = |id| -(ranks.get(&self.spelling(id)).copied().unwrap_or(merges.len()) as f32);
        let scores: Vec<_> = (0..self.size as u32).map(score).collect();
        let first = self.source.encode_bare("a", Mode::Document)?.first().copied();
        let space_prefix = first.is_some_and(|id| self.spelling(id).starts_with('▁'));
        let normalizer = json!(self.inner.get_normalizer());
        let pre_tokenizer = json!(self.inner.get_pre_tokenizer());
        // Gemma's splits at spaces, of which its normalizer has left none.
        let never_splits = pre_tokenizer.is_null() || pre_tokenizer["pattern"] == json!({ "String": " " });
        let is_plain = normalizer == sentencepiece_normalizer(space_prefix) && never_splits;
        let is_gemma4 = is_plain && !space_prefix && self.inner.token_to_id("<turn|>").is_some();
        self.metadata.insert(MODEL, if is_gemma4 { "gemma4" } else { "llama" });
        self.metadata.insert(SCORES, scores);
        self.metadata.insert(SPACE_PREFIX, space_prefix);

        let only_metaspace = normalizer.is_null() && pre_tokenizer["type"] == "Metaspace";
        if only_metaspace && space_prefix {
            self.caveat(match pre_tokenizer["prepend_scheme"] == "first" {
                true => "will put a space after each special token, where this tokenizer puts one only at the start",
                false => "will put a space before a text that already starts with one, which this tokenizer does not",
            });
        }
        let is_plain_metaspace = only_metaspace && pre_tokenizer["split"] == false;
        if !is_plain && !is_plain_metaspace {
            self.caveat("will skip this tokenizer's normalizer and pre-tokenizer, so some text will get other tokens");
        }
        if options.ignore_merges.is_some() || (!is_gemma4 && !self.has_every_merge(merges)) {
            self.caveat("will merge by score and not by this tokenizer's list, so some text will get other tokens");
        }
        self.keep(extra::BPE, options)?;
        self.keep_stages()
    }

    /// Whether any two pieces that spell a third are merged, as they are by score.
    fn has_every_merge(&self, merges: &Merges) -> bool {
        let pairs: HashSet<_> = merges.iter().map(|(left, right)| (left.as_str(), right.as_str())).collect();
        let added = self.inner.get_added_vocabulary().get_vocab();
        let is_piece = |text: &str| self.inner.token_to_id(text).is_some() && !added.contains_key(text);
        self.inner.get_vocab(false).keys().filter(|token| is_piece(token)).all(|token| {
            let mut splits = token.char_indices().skip(1).map(|(at, _)| token.split_at(at));
            splits.all(|(left, right)| pairs.contains(&(left, right)) || !is_piece(left) || !is_piece(right))
        })
    }

    fn keep_stages(&mut self) -> Result<()> {
        self.keep(extra::NORMALIZER, self.inner.get_normalizer())?;
        self.keep(extra::PRE_TOKENIZER, self.inner.get_pre_tokenizer())?;
        self.inner.get_decoder().map_or(Ok(()), |decoder| self.keep(extra::DECODER, decoder))
    }

    fn marker_ids(&mut self) {
        let Tokenizer { prefix, suffix, stated_bos, ends, .. } = self.source;
        let bos = prefix.first().copied().filter(|&id| (id as usize) < self.size);
        let eos = self.named_id("eos_token").or(ends.first().copied());
        let mut other_ends = ends.iter().copied().filter(|&id| Some(id) != eos);
        let ids = [
            (BOS, bos.or(self.named_id("bos_token")).or(*stated_bos)),
            (EOS, eos),
            (EOT, other_ends.next()),
            (EOM, other_ends.next()),
            (UNKNOWN, self.named_id("unk_token")),
            (PADDING, self.named_id("pad_token")),
            (SEPARATOR, self.named_id("sep_token")),
            (MASK, self.named_id("mask_token")),
        ];
        for (key, id) in ids {
            if let Some(id) = id {
                self.metadata.insert(key, id);
            }
        }
        self.metadata.insert(ADD_BOS, !prefix.is_empty());
        if eos.is_some_and(|eos| suffix == &[eos]) {
            self.metadata.insert(ADD_EOS, true);
        }
        if eos.is_none() {
            self.caveat("will take a token of its own choice for EOS, because this model names none");
        }
    }

    fn templates(&mut self) {
        let mut names = Vec::new();
        for (name, source) in &self.source.templates {
            if name == DEFAULT_TEMPLATE {
                self.metadata.insert(TEMPLATE, source.as_str());
            } else {
                self.metadata.insert(format!("{TEMPLATE}.{name}"), source.as_str());
                names.push(name);
            }
        }
        if !names.is_empty() {
            self.metadata.insert(TEMPLATE_NAMES, Strings::from_iter(names));
        }
    }

    /// Keeps the added tokens and the end tokens, if the standard keys give others.
    fn keep_attributes(&mut self) -> Result<()> {
        let standard = Keys::new(self.metadata)?.attributes(|text| self.inner.token_to_id(text))?;
        let Tokenizer { pipeline, ends, .. } = self.source;
        let ours = added_tokens(self.inner);
        let with_id = |token: AddedToken| Some((self.inner.token_to_id(&token.content)?, token));
        let theirs: BTreeMap<_, _> = standard.added.into_iter().filter_map(with_id).collect();
        if ours != theirs {
            self.keep(extra::ADDED_TOKENS, Vec::from_iter(ours.values()))?;
        }
        let has_normalizer = self.inner.get_normalizer().is_some();
        let is_sentencepiece = self.metadata.get::<&str>(MODEL)? != "gpt2";
        let options = |token: &AddedToken| {
            [token.single_word, token.lstrip, token.rstrip, token.normalized && has_normalizer && is_sentencepiece]
        };
        let differing = ours.iter().filter(|(id, token)| theirs.get(id).is_some_and(|t| options(t) != options(token)));
        self.caveat_about(
            differing.map(|(&id, _)| id),
            "will ignore the options, such as rstrip, that find {} in text",
        );
        let hidden = theirs.iter().filter(|(id, token)| token.special && !pipeline.controls.contains_key(id));
        self.caveat_about(hidden.map(|(&id, _)| id), "will take {} for a control token, and not for text");

        if *ends != standard.ends {
            self.keep(extra::ENDS, ends)?;
        }
        self.caveat_about(ends.difference(&standard.ends).copied(), "will not end a reply at {}");
        // It also stops at markers such as `<|fim_pad|>`, which no reply has.
        let controls: BTreeSet<_> = pipeline.controls.keys().copied().collect();
        self.caveat_about(&(&standard.ends - ends) - &controls, "will also end a reply at {}");
        if self.inner.get_encode_special_tokens() {
            self.caveat("will find special tokens in a prompt, which this tokenizer treats as text");
            self.keep(extra::SPLIT_SPECIAL_TOKENS, true)?;
        }
        Ok(())
    }

    /// Keeps what goes around a text and what templates can name, if the standard keys give something else.
    fn keep_markers(&mut self) -> Result<()> {
        let keys = Keys::new(self.metadata)?;
        let (affixes, standard_names) = (keys.affixes()?, keys.special_tokens()?);
        let Tokenizer { prefix, suffix, special_tokens, templates, .. } = self.source;
        if (prefix, suffix) != (&affixes.0, &affixes.1) {
            self.caveat("will put other tokens around a text than this tokenizer's post-processor does");
            self.keep(extra::AFFIXES, (prefix, suffix))?;
        }
        if *special_tokens != standard_names {
            self.keep(extra::SPECIAL_TOKENS, special_tokens)?;
        }
        for (name, spelling) in special_tokens {
            let is_given = ["bos_token", "eos_token"].contains(&&**name) && standard_names.get(name) == Some(spelling);
            if !is_given && templates.values().any(|source| source.contains(name.as_str())) {
                self.caveat(&format!("will not give the chat template this tokenizer's {name}"));
            }
        }
        if !prefix.is_empty() && !templates.is_empty() {
            self.keep(extra::CHAT_ADDS_BOS, false)?;
            let chat = self.source.encode_chat_with(&[Message::new(Role::User, "Hi")], &ChatOptions::default());
            if chat.is_ok_and(|chat| !chat.starts_with(prefix)) {
                self.caveat("will start a chat with BOS, which this model's template leaves out");
            }
        }
        Ok(())
    }
}

/// The merges in order, which the crate gives out only by serializing the model.
fn merges_of(model: &BPE) -> Result<Merges> {
    #[derive(Deserialize)]
    struct Serialized {
        merges: Merges,
    }
    let json = serde_json::to_string(model).map_err(invalid)?;
    Ok(serde_json::from_str::<Serialized>(&json).map_err(invalid)?.merges)
}
