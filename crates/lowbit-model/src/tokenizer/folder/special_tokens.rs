//! The tokens that the files beside `tokenizer.json` add or name.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use serde_json::{Map, Value};
use tokenizers::AddedToken;

use super::class::Class;
use crate::text::read_optional_json;
use crate::tokenizer::guard::invalid;
use crate::{Result, folder};

/// The names that every tokenizer has, in the order in which their tokens get ids if they are new.
const NAMES: [&str; 7] = ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

pub(super) struct SpecialTokens {
    /// The entries of `added_tokens_decoder`, or in an older folder of `added_tokens.json`.
    listed: Vec<AddedToken>,
    /// Whether those replace the options that `tokenizer.json` has for the same tokens.
    listed_wins: bool,
    named: Vec<(String, AddedToken)>,
    unnamed: Vec<AddedToken>,
}

impl SpecialTokens {
    pub fn read(dir: &Path, settings: &Value, class: Class) -> Result<Self> {
        let mut keys: Map<_, _> = class.default_tokens().iter().map(|&(key, text)| (key.into(), text.into())).collect();
        keys.extend(settings.as_object().cloned().unwrap_or_default());
        if let Some(old_name) = keys.remove("additional_special_tokens") {
            keys.entry("extra_special_tokens").or_insert(old_name);
        }
        let decoder = keys.remove("added_tokens_decoder");
        let mut unnamed = parse_list(keys.get("extra_special_tokens"));
        if decoder.is_none() {
            let map: Map<_, _> = read_optional_json(&dir.join(folder::SPECIAL_TOKENS_MAP))?;
            unnamed.extend(parse_list(map.get("extra_special_tokens")));
            if unnamed.is_empty() {
                unnamed = parse_list(map.get("additional_special_tokens"));
            }
            keys.extend(map);
        }
        if let Some(Value::Object(by_name)) = keys.remove("extra_special_tokens") {
            keys.extend(by_name);
        }

        let others = keys.keys().map(String::as_str).filter(|key| key.ends_with("_token") && !NAMES.contains(key));
        let name_token = |name: &str| Some((name.to_owned(), parse_special(keys.get(name)?)?));
        let named: Vec<_> = NAMES.into_iter().chain(others).filter_map(name_token).collect();

        let mut listed = BTreeMap::new();
        if let Some(decoder) = &decoder {
            for (id, token) in decoder.as_object().into_iter().flatten() {
                let entry = id.parse::<u32>().ok().zip(parse(token));
                listed.extend([entry.ok_or_else(|| invalid(format!("entry {id:?} of added_tokens_decoder is bad")))?]);
            }
        } else {
            let ids: BTreeMap<String, u32> = read_optional_json(&dir.join(folder::ADDED_TOKENS))?;
            for (content, id) in ids {
                let mut special = named.iter().map(|(_, token)| token).chain(&unnamed);
                let is_special = special.any(|token| token.content == content);
                listed.insert(id, AddedToken::from(content, is_special));
            }
        }
        Ok(Self { listed: listed.into_values().collect(), listed_wins: decoder.is_some(), named, unnamed })
    }

    /// The tokens of `tokenizer.json` and these, in the order in which to add them. A later entry replaces the options
    /// of an earlier one.
    pub fn added_to(&self, in_file: Vec<AddedToken>) -> Vec<AddedToken> {
        let mut tokens = in_file;
        let mut known: HashSet<_> = tokens.iter().map(|token| token.content.clone()).collect();
        for token in &self.listed {
            if known.insert(token.content.clone()) || self.listed_wins {
                tokens.push(token.clone());
            }
        }
        for token in &mut tokens {
            token.special |= self.named.iter().any(|(_, named)| named.content == token.content);
        }
        let special = self.named.iter().map(|(_, token)| token).chain(&self.unnamed);
        tokens.extend(special.filter(|token| known.insert(token.content.clone())).cloned());
        tokens
    }

    pub fn spellings(self) -> BTreeMap<String, String> {
        self.named.into_iter().map(|(name, token)| (name, token.content)).collect()
    }
}

/// A token that is written as an object, in which every option may be left out.
pub(super) fn parse(json: &Value) -> Option<AddedToken> {
    let flag = |name: &str| json[name] == true;
    let token = AddedToken::from(json["content"].as_str()?, flag("special"));
    let token = token.single_word(flag("single_word")).lstrip(flag("lstrip")).rstrip(flag("rstrip"));
    Some(token.normalized(json["normalized"].as_bool().unwrap_or(!flag("special"))))
}

fn parse_special(json: &Value) -> Option<AddedToken> {
    match json {
        Value::String(content) => Some(AddedToken::from(content, true)),
        object => Some(parse(object)?.special(true).normalized(object["normalized"] == true)),
    }
}

fn parse_list(json: Option<&Value>) -> Vec<AddedToken> {
    json.and_then(Value::as_array).into_iter().flatten().filter_map(parse_special).collect()
}
