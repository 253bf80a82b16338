//! JSON schemas: their limits, their rule in a grammar, and the plain forms that other notations can spell.

use serde_json::{Map, Value, json};

use crate::error::{ApiError, Result};

/// The most bytes in a schema, or in all of a request's tools.
const MAX_SCHEMA: usize = 256 << 10;
/// The most objects in a schema. Through `$ref`, they can all be nested, and compiling it recurses once for each.
const MAX_OBJECTS: usize = 4096;
/// The stack that so many take, with room to spare. Only what is used is backed by memory.
pub const STACK_BYTES: usize = 512 << 20;
/// The most properties of an object. With many more that are optional, the parser gives up in the middle of a reply.
const MAX_PROPERTIES: usize = 256;

/// Keywords that allow every value.
const ANNOTATIONS: [&str; 7] = ["title", "description", "default", "examples", "deprecated", "$comment", "$schema"];
/// Where a schema keeps what its `$ref`s name.
const DEFINITIONS: [&str; 2] = ["$defs", "definitions"];

pub fn require_small(param: &str, schema: &impl serde::Serialize) -> Result<()> {
    if serde_json::to_string(schema).is_ok_and(|text| text.len() <= MAX_SCHEMA) {
        return Ok(());
    }
    Err(ApiError::invalid(param, format!("it is over the limit of {} KiB", MAX_SCHEMA >> 10)))
}

/// A rule of a Lark grammar for the JSON that a schema allows.
pub fn json_rule(param: &str, schema: &Value) -> Result<String> {
    require_simple(param, schema)?;
    let mut schema = if *schema == true { json!({}) } else { schema.clone() };
    if let Some(keys) = schema.as_object_mut() {
        // With white space free, a small model can go on writing it for ever.
        let mut layout = json!({ "whitespace_flexible": false, "item_separator": ", ", "key_separator": ": " });
        // Granite 4 and others write `ü` as an escape. Denied that, they would go on to the escape of a control character.
        layout["json_allow_general_unicode_escapes"] = true.into();
        keys.insert("x-guidance".into(), layout);
    }
    Ok(format!("%json {schema}"))
}

pub fn require_simple(param: &str, schema: &Value) -> Result<()> {
    let mut unseen = vec![schema];
    let mut objects = 0;
    while let Some(value) = unseen.pop() {
        unseen.extend(list(value));
        let Some(object) = value.as_object() else { continue };
        unseen.extend(object.values());
        objects += 1;
        let named = value["properties"].as_object().map_or(0, Map::len);
        let listed = ["required", "prefixItems"].map(|key| value[key].as_array().map_or(0, Vec::len));
        if objects > MAX_OBJECTS || named > MAX_PROPERTIES || listed.iter().any(|&len| len > MAX_PROPERTIES) {
            let limit = format!("a schema is limited to {MAX_OBJECTS} objects, each of {MAX_PROPERTIES} properties");
            return Err(ApiError::invalid(param, limit));
        }
    }
    Ok(())
}

/// Whether a tool or a parameter can be named without quotes.
pub fn is_plain_name(name: &str) -> bool {
    !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || "_-.".contains(c))
}

pub fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

/// Whether a schema has no keyword but these and annotations.
pub fn has_only(schema: &Value, keywords: &[&str]) -> bool {
    let is_known = |key: &String| keywords.iter().chain(&ANNOTATIONS).any(|known| known == key);
    schema.as_object().is_some_and(|object| object.keys().all(is_known))
}

/// Whether a schema allows every value of a type, and of no other but null.
pub fn is_any(schema: &Value, name: &str) -> bool {
    let types = Vec::from_iter(list(&schema["type"]).filter(|&other| other != "null"));
    has_only(schema, &["type"]) && (schema["type"] == name || types == [name])
}

pub fn is_never_a_string(schema: &Value) -> bool {
    let has_type = schema["type"].is_string() || schema["type"].is_array();
    has_type && list(&schema["type"]).chain([&schema["type"]]).all(|name| name != "string")
}

/// The strings that a schema lists, if they are all that it allows.
pub fn strings_of(schema: &Value) -> Option<Vec<&str>> {
    let keyword = if schema.get("const").is_some() { "const" } else { "enum" };
    let is_a_list = has_only(schema, &["type", keyword]) && (schema["type"].is_null() || schema["type"] == "string");
    let strings: Option<Vec<_>> = list(&schema["enum"]).chain(schema.get("const")).map(Value::as_str).collect();
    strings.filter(|strings| is_a_list && !strings.is_empty())
}

/// The properties of an object that asks for no others, and has no further constraint.
pub fn named_properties(schema: &Value) -> Option<Vec<(&String, &Value)>> {
    let keywords = [&["type", "properties", "required", "additionalProperties"][..], &DEFINITIONS].concat();
    let properties = schema["properties"].as_object();
    let others = &schema["additionalProperties"];
    let is_named = |key: &Value| key.as_str().is_some_and(|key| schema["properties"].get(key).is_some());
    let is_plain = schema["type"] == "object"
        && has_only(schema, &keywords)
        && (others == false || (others.is_null() && properties.is_some()))
        && list(&schema["required"]).all(is_named)
        && properties.into_iter().flatten().all(|(key, property)| is_plain_name(key) && property.is_object());
    is_plain.then(|| properties.into_iter().flatten().collect())
}

/// The schemas of which a value must match one, after any reference into `root`.
pub fn alternatives<'a>(schema: &'a Value, root: &'a Value) -> Vec<&'a Value> {
    let follow = |schema: &'a Value| {
        let reference = schema["$ref"].as_str().filter(|_| has_only(schema, &["$ref"]));
        reference.and_then(|reference| root.pointer(reference.strip_prefix('#')?)).unwrap_or(schema)
    };
    let schema = follow(schema);
    match schema["anyOf"].as_array().filter(|any| !any.is_empty() && has_only(schema, &["anyOf"])) {
        Some(any) => any.iter().map(follow).collect(),
        None => vec![schema],
    }
}

/// A part of `root` as a schema of its own. It has none if it refers to more of `root` than the definitions.
pub fn standing_alone(part: &Value, root: &Value) -> Option<Value> {
    let mut part = part.clone();
    let text = part.to_string();
    let references = text.matches(r#""$ref":"#).count();
    if references > 0 {
        let to_definitions = DEFINITIONS.map(|key| text.matches(&format!(r##""$ref":"#/{key}/"##)).count());
        let has_its_own = DEFINITIONS.iter().any(|key| part.get(key).is_some());
        if has_its_own || references != to_definitions.iter().sum::<usize>() {
            return None;
        }
        part.as_object_mut()?.extend(DEFINITIONS.iter().filter_map(|&key| Some((key.into(), root.get(key)?.clone()))));
    }
    Some(part)
}
