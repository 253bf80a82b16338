//! Who a model is: its name, licence and ancestry, from the YAML at the top of a folder's `README.md`.

use std::collections::BTreeMap;
use std::path::Path;

use lowbit_formats::gguf::{Metadata, Strings};
use saphyr_parser::{Event, Parser, ScalarStyle, ScanError};

use crate::{Result, Tokenizer, folder, read_text};

const NAME: &str = "general.name";
const BASE_MODEL: &str = "general.base_model.";

/// The card's keys for which llama.cpp has one text, and its own. A list is joined with commas.
const LICENCE: [(&str, &str); 3] = [
    ("license", "general.license"),
    ("license_name", "general.license.name"),
    ("license_link", "general.license.link"),
];

/// The same for lists.
const LISTS: [(&[&str], &str); 2] =
    [(&["tags", "pipeline_tag"], "general.tags"), (&["languages", "language"], "general.languages")];

/// If a model's name has one of these, llama.cpp takes its tokenizer for Phi-3's, and fails without these tokens.
const PHI3_NAMES: [&str; 2] = ["phi-3", "phi3"];
const PHI3_TOKENS: [&str; 4] = ["<s>", "</s>", "<unk>", "<|endoftext|>"];

/// The values of each key at the top level: a scalar, or those of a list.
type Fields = BTreeMap<String, Vec<String>>;

pub(super) struct Card {
    fields: Fields,
    /// That of the folder, or of the hub's repository that the folder is a snapshot of.
    folder_name: Option<String>,
}

impl Card {
    /// A card that cannot be read is no reason to refuse a model, so it is only one of the `caveats`.
    pub fn read(dir: &Path, caveats: &mut Vec<String>) -> Self {
        let path = dir.join(folder::CARD);
        let text = if path.is_file() { read_text(&path).map_err(|error| error.to_string()) } else { Ok(String::new()) };
        let fields = text.and_then(|text| parse(&text).map_err(|error| format!("{}: {error}", path.display())));
        let fields = fields.unwrap_or_else(|cause| {
            caveats.push(format!("the file will not have the licence and base model of {cause}"));
            Fields::new()
        });
        Self { fields, folder_name: folder_name(dir) }
    }

    /// Writes what it says, in place of what `metadata` says of the same things.
    pub fn write_gguf(&self, tokenizer: &Tokenizer, metadata: &mut Metadata, caveats: &mut Vec<String>) {
        let is_phi3 = |name: &str| PHI3_NAMES.iter().any(|phi3| name.to_lowercase().contains(phi3));
        let has_phi3_tokens = PHI3_TOKENS.iter().all(|token| tokenizer.token_id(token).is_some());
        let old_name = metadata.get::<&str>(NAME).ok();
        match self.values(&["name", "model_name"]).next().or(self.folder_name.as_deref()) {
            // An adapter's name must not change how the base model's tokenizer is read.
            Some(name) if old_name.is_some_and(|old_name| is_phi3(old_name) != is_phi3(name)) => {}
            Some(name) if is_phi3(name) && !has_phi3_tokens => {
                caveats.push(format!("the name {name:?} is left out, as it makes llama.cpp look for Phi-3's tokens"));
            }
            Some(name) => metadata.insert(NAME, name),
            None => {}
        }
        if self.values(&["license"]).next().is_some() {
            for (field, key) in LICENCE {
                match Vec::from_iter(self.values(&[field])).join(",").as_str() {
                    "" => drop(metadata.remove(key)),
                    value => metadata.insert(key, value),
                }
            }
        }
        for (fields, key) in LISTS {
            if self.values(fields).next().is_some() {
                metadata.insert(key, Strings::from_iter(self.values(fields)));
            }
        }
        self.write_base_models(metadata);
    }

    fn write_base_models(&self, metadata: &mut Metadata) {
        let models = Vec::from_iter(self.values(&["base_model"]));
        if models.is_empty() {
            return;
        }
        let old_keys = Vec::from_iter(metadata.iter().map(|(key, _)| key.to_owned()));
        old_keys.iter().filter(|key| key.starts_with(BASE_MODEL)).for_each(|key| drop(metadata.remove(key)));
        metadata.insert(format!("{BASE_MODEL}count"), models.len() as u32);
        for (index, model) in models.into_iter().enumerate() {
            let mut insert = |key: &str, value: &str| metadata.insert(format!("{BASE_MODEL}{index}.{key}"), value);
            match model.split_once('/').filter(|(owner, name)| folder::is_plain(owner) && folder::is_plain(name)) {
                Some((owner, name)) => {
                    insert("name", name);
                    insert("organization", owner);
                    insert("repo_url", &format!("{}/{model}", folder::HUB));
                }
                None if model.contains("://") => insert("repo_url", model),
                // PEFT writes the path of a local base, whose folders are nobody's business.
                None => insert("name", model.trim_end_matches('/').rsplit(['/', '\\']).next().unwrap_or(model)),
            }
        }
    }

    fn values<'a>(&'a self, keys: &[&str]) -> impl Iterator<Item = &'a str> {
        keys.iter().filter_map(|&key| self.fields.get(key)).flatten().map(String::as_str)
    }
}

fn folder_name(dir: &Path) -> Option<String> {
    let dir = dir.canonicalize().ok()?;
    let names = dir.iter().rev().take(3).map(|name| name.to_string_lossy()).collect::<Vec<_>>();
    let name = match &names[..] {
        [_, snapshots, repository] if snapshots == "snapshots" => repository.rsplit("--").next()?,
        _ => names.first()?,
    };
    (!name.starts_with(['.', '/'])).then(|| name.into())
}

/// It goes by the parser's events, so that an alias is never expanded: a few lines of those can stand for gigabytes.
fn parse(readme: &str) -> Result<Fields, ScanError> {
    let mut lines = readme.trim_start().lines().map(str::trim_end);
    let mut fields = Fields::new();
    if lines.next() != Some("---") {
        return Ok(fields);
    }
    let yaml = Vec::from_iter(lines.take_while(|&line| line != "---")).join("\n");

    // Whether each open collection is a list, and the key at the top level whose value is being read.
    let mut open = Vec::new();
    let mut key = None::<String>;
    for event in Parser::new_from_str(&yaml) {
        match event?.0 {
            Event::MappingStart(..) => open.push(false),
            Event::SequenceStart(..) => open.push(true),
            Event::MappingEnd | Event::SequenceEnd => drop(open.pop()),
            Event::Scalar(text, ..) if open == [false] && key.is_none() => {
                key = Some(text.into());
                continue;
            }
            Event::Scalar(text, style, ..) => {
                let is_null = text.is_empty() || (style == ScalarStyle::Plain && ["~", "null"].contains(&&*text));
                if let (Some(key), [false] | [false, true], false) = (&key, &open[..], is_null) {
                    fields.entry(key.clone()).or_default().push(text.into());
                }
            }
            _ => {}
        }
        if open.len() <= 1 {
            key = None;
        }
    }
    Ok(fields)
}
