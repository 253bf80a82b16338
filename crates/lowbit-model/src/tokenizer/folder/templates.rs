//! Where a folder keeps its chat templates.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;

use crate::text::{read_optional_json, read_text};
use crate::tokenizer::chat::DEFAULT_TEMPLATE;
use crate::{Result, folder};

/// The templates by name: the `.jinja` files, or else those in the settings, or else those in `chat_template.json`.
pub(super) fn read(dir: &Path, settings: &Value) -> Result<BTreeMap<String, String>> {
    let mut templates = BTreeMap::new();
    let default = dir.join(folder::CHAT_TEMPLATE);
    if default.exists() {
        templates.insert(DEFAULT_TEMPLATE.to_owned(), read_text(&default)?);
    }
    for file in folder::named_templates(dir) {
        let name = file.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        templates.insert(name, read_text(&dir.join(file))?);
    }
    if templates.is_empty() {
        templates = parse(&settings["chat_template"]);
    }
    if templates.is_empty() {
        templates = parse(&read_optional_json::<Value>(&dir.join(folder::PROCESSOR_TEMPLATE))?["chat_template"]);
    }
    Ok(templates)
}

fn parse(json: &Value) -> BTreeMap<String, String> {
    let entry = |name: Option<&str>, source: &Value| Some((name?.to_owned(), source.as_str()?.to_owned()));
    match json {
        Value::Array(list) => list.iter().filter_map(|item| entry(item["name"].as_str(), &item["template"])).collect(),
        Value::Object(by_name) => by_name.iter().filter_map(|(name, source)| entry(Some(name), source)).collect(),
        source => entry(Some(DEFAULT_TEMPLATE), source).into_iter().collect(),
    }
}
