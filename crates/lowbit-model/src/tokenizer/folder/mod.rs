//! The tokenizer of a Hugging Face folder, as `transformers`' `AutoTokenizer` reads it.

mod class;
mod special_tokens;
mod templates;

use std::collections::BTreeSet;
use std::path::Path;

use serde::Deserialize;
use serde_json::Value;
use tokenizers::{
    AddedToken, DecoderWrapper, Encoding, Model, PostProcessor, PostProcessorWrapper, PreTokenizerWrapper, Token,
};

use self::class::Class;
use self::special_tokens::SpecialTokens;
use super::Tokenizer;
use super::guard::{guarded, invalid};
use super::pipeline::{Pipeline, added_tokens};
use super::stages::{parse_model, parse_normalizer, parse_stage};
use crate::text::{read_json, read_optional_json};
use crate::{Error, Result, folder};

/// `tokenizer.json`. Its truncation and padding are left out, as `transformers` applies them only when asked to.
#[derive(Deserialize)]
struct File {
    #[serde(default)]
    added_tokens: Vec<Value>,
    #[serde(default)]
    normalizer: Value,
    #[serde(default)]
    pre_tokenizer: Value,
    #[serde(default)]
    post_processor: Value,
    #[serde(default)]
    decoder: Value,
    model: Value,
}

/// Special tokens that end a turn even if the folder does not say so, as many name only one of theirs.
const END_SPELLINGS: &[&str] = &[
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<end_of_turn>",
    "<turn|>",
    "<|tool_response>",
    "<|return|>",
    "<|call|>",
];

impl Tokenizer {
    /// Reads a folder's tokenizer, for a model with `size` rows in its embedding.
    pub(crate) fn from_folder(dir: &Path, size: usize) -> Result<Self> {
        let file: File = read_json(&dir.join(folder::TOKENIZER))?;
        let settings: Value = read_optional_json(&dir.join(folder::TOKENIZER_CONFIG))?;
        let config: Value = read_json(&dir.join(folder::CONFIG))?;

        let mut tokenizer = tokenizers::Tokenizer::new(parse_model(file.model)?);
        if let Some((token, id)) = tokenizer.get_model().get_vocab().into_iter().find(|&(_, id)| id as usize >= size) {
            return Err(Error::Invalid(format!("token {token:?} has id {id}, but the model has {size} tokens")));
        }
        tokenizer.with_normalizer(parse_normalizer(&file.normalizer)?).map_err(invalid)?;
        tokenizer.with_pre_tokenizer(parse_stage::<PreTokenizerWrapper>("pre_tokenizer", &file.pre_tokenizer)?);
        tokenizer.with_decoder(parse_stage::<DecoderWrapper>("decoder", &file.decoder)?);
        let class = Class::of(&settings, &config);
        class.rebuild(&mut tokenizer, &settings)?;

        let in_file: Option<Vec<AddedToken>> = file.added_tokens.iter().map(special_tokens::parse).collect();
        let in_file = in_file.ok_or_else(|| invalid("an entry of added_tokens has no content"))?;
        let special_tokens = SpecialTokens::read(dir, &settings, class)?;
        guarded(|| tokenizer.add_tokens(special_tokens.added_to(in_file)))?;
        tokenizer.set_encode_special_tokens(settings["split_special_tokens"] == true);

        let special_tokens = special_tokens.spellings();
        let mut ends = stated_ends(dir, &config)?;
        ends.extend(special_tokens.get("eos_token").and_then(|eos| tokenizer.token_to_id(eos)));
        ends.extend(spelled_ends(&tokenizer));
        // GPT-2's default stays in the configurations of models with smaller vocabularies.
        ends.retain(|&id| (id as usize) < size);

        let (prefix, suffix) = affixes(parse_stage("post_processor", &file.post_processor)?)?;
        let stated_bos =
            token_setting(&config, "bos_token_id").as_u64().filter(|&id| id < size as u64).map(|id| id as u32);
        let templates = templates::read(dir, &settings)?;
        let pipeline = Pipeline::new(tokenizer, &ends);
        Ok(Self { pipeline, prefix, suffix, stated_bos, ends, special_tokens, templates, prefixes_chats: false })
    }
}

/// The tokens that the post-processor puts before and after a text. It overrules `add_bos_token` in the settings.
fn affixes(post_processor: Option<PostProcessorWrapper>) -> Result<(Vec<u32>, Vec<u32>)> {
    const TEXT: u32 = u32::MAX;
    let Some(post_processor) = post_processor else { return Ok(Default::default()) };
    let text = Encoding::from_tokens(vec![Token::new(TEXT, "a".into(), (0, 1))], 0);
    let processed = guarded(|| post_processor.process(text, None, true))?;
    match processed.get_ids().split(|&id| id == TEXT).collect::<Vec<_>>()[..] {
        [prefix, suffix] => Ok((prefix.into(), suffix.into())),
        _ => Err(invalid("the post-processor does not keep the text exactly once")),
    }
}

/// A multimodal model may have it in the settings of its text model.
fn token_setting<'a>(config: &'a Value, key: &str) -> &'a Value {
    if config[key].is_null() { &config["text_config"][key] } else { &config[key] }
}

/// The ids at which `transformers` stops generating.
fn stated_ends(dir: &Path, config: &Value) -> Result<BTreeSet<u32>> {
    let generation: Value = read_optional_json(&dir.join(folder::GENERATION_CONFIG))?;
    let stated = match &generation["eos_token_id"] {
        Value::Null => token_setting(config, "eos_token_id"),
        stated => stated,
    };
    let ids = stated.as_array().map_or(std::slice::from_ref(stated), Vec::as_slice);
    Ok(ids.iter().filter_map(|id| id.as_u64()?.try_into().ok()).collect())
}

fn spelled_ends(tokenizer: &tokenizers::Tokenizer) -> impl Iterator<Item = u32> + use<> {
    // Where there is a `<|return|>`, `<|end|>` only closes a part of the reply.
    let end_is_final = tokenizer.token_to_id("<|return|>").is_none();
    let is_end = move |spelling: &str| END_SPELLINGS.contains(&spelling) || (spelling == "<|end|>" && end_is_final);
    added_tokens(tokenizer).into_iter().filter(move |(_, token)| is_end(&token.content)).map(|(id, _)| id)
}
