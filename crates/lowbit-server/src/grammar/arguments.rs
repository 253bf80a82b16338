//! A tool's arguments in the notations that are not JSON.
//!
//! Objects, lists and strings with no further constraint are spelled as the model spells them. Any other value is JSON,
//! which the notations take as well. Only XML cannot take a string that way, so there some schemas have no grammar.

use serde_json::Value;

use super::lark::{GEMMA_QUOTE, Lark, literal};
use super::schema::{
    alternatives, has_only, is_any, is_never_a_string, list, named_properties, standing_alone, strings_of,
};
use crate::error::Result;

/// Values below this depth are JSON.
const MAX_DEPTH: usize = 4;
/// Each reference is spelled out, or takes a copy of the definitions. That may make a schema so many times as long.
const MAX_GROWTH: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub enum Notation {
    Xml,
    Gemma,
    Python,
}

pub struct Arguments<'a, 'b> {
    lark: &'a mut Lark<'b>,
    notation: Notation,
    root: &'a Value,
    spare_bytes: usize,
}

/// An expression, or none if the schema cannot be held to in this notation.
type Written = Result<Option<String>>;

impl<'a, 'b> Arguments<'a, 'b> {
    pub fn new(lark: &'a mut Lark<'b>, notation: Notation, root: &'a Value) -> Self {
        Self { lark, notation, root, spare_bytes: MAX_GROWTH * root.to_string().len() }
    }

    /// The members of an object, without its brackets. They come in the order in which the model was shown them.
    pub fn members(&mut self, schema: &'a Value, depth: usize) -> Written {
        let Some(mut properties) = named_properties(schema) else { return Ok(None) };
        let separator = match self.notation {
            Notation::Xml => "",
            Notation::Python => r#"", ""#,
            Notation::Gemma => {
                properties.sort_by_cached_key(|(key, _)| key.to_lowercase());
                r#"",""#
            }
        };
        // `rest` is one or more of the members from some place on, and `skip` is `?` if all of those are optional.
        let mut rest = None;
        let mut skip = "?";
        for (key, property) in properties.into_iter().rev() {
            let Some(mut body) = self.member(key, property, depth)? else { return Ok(None) };
            let is_required = list(&schema["required"]).any(|required| required == key);
            if let Some(rest) = rest {
                body += &format!(" ({separator} {rest}){skip}");
                if !is_required {
                    body += &format!(" | {rest}");
                }
            }
            rest = Some(self.lark.rule(body));
            skip = if is_required { "" } else { skip };
        }
        Ok(Some(rest.map_or(String::new(), |rest| rest + skip)))
    }

    fn member(&mut self, key: &str, schema: &'a Value, depth: usize) -> Written {
        let (opening, value) = match self.notation {
            Notation::Xml => (format!("<parameter={key}>\n"), self.xml_value(schema)?),
            Notation::Gemma => (format!("{key}:"), self.value(schema, depth + 1)?),
            Notation::Python => (format!("{key}="), self.value(schema, depth + 1)?),
        };
        Ok(value.map(|value| format!("{} {value}", literal(opening))))
    }

    /// A parameter's bare text and its closing tag.
    fn xml_value(&mut self, schema: &'a Value) -> Written {
        const CLOSE: &str = "\n</parameter>\n";
        let alternatives = alternatives(schema, self.root);
        let allows = |name| alternatives.iter().any(|schema| is_any(schema, name));
        if alternatives.iter().all(|schema| is_never_a_string(schema)) || has_only(schema, &[]) {
            let booleans = if allows("boolean") { r#" | "True" | "False""# } else { "" };
            return Ok(self.json(schema)?.map(|json| format!("({json}{booleans}) {}", literal(CLOSE))));
        }
        // Beside a string, bare text can be told only from null.
        let mut texts = Vec::new();
        for &alternative in &alternatives {
            if !self.spend(alternative) {
                return Ok(None);
            }
            match strings_of(alternative) {
                Some(strings) if !strings.iter().any(|string| string.contains("</parameter>")) => {
                    texts.extend(strings.iter().map(|string| literal(format!("{string}{CLOSE}"))));
                }
                _ if is_any(alternative, "null") => texts.push(literal(format!("None{CLOSE}"))),
                _ if is_any(alternative, "string") => {}
                _ => return Ok(None),
            }
        }
        if allows("string") {
            return Ok(Some(format!(r#"{} "\n""#, self.lark.shortest(r#"/(?s:.*)/ "</parameter>""#))));
        }
        Ok(Some(self.lark.any_of(&texts)))
    }

    /// A value in Gemma's notation or in Python's.
    fn value(&mut self, schema: &'a Value, depth: usize) -> Written {
        let mut written = Vec::new();
        for alternative in alternatives(schema, self.root) {
            let has_room = depth <= MAX_DEPTH && self.spend(alternative);
            let native = match self.notation {
                _ if !has_room => None,
                Notation::Gemma => self.gemma_value(alternative, depth)?,
                _ => self.python_value(alternative)?,
            };
            let Some(one) = (if native.is_some() { native } else { self.json(alternative)? }) else { return Ok(None) };
            written.push(one);
        }
        Ok(Some(self.lark.any_of(&written)))
    }

    /// LFM2 writes both kinds of quotes, and constants in both ways.
    fn python_value(&mut self, schema: &Value) -> Written {
        let native = match bare_strings(schema) {
            Some(texts) => self.lark.terminal(format!(r#""'" {texts} "'""#)),
            None if is_any(schema, "string") => r#"/'([^'\\]|\\['"\\nrt])*'/"#.into(),
            None if is_any(schema, "boolean") => r#""True" | "False""#.into(),
            None if is_any(schema, "null") => r#""None""#.into(),
            None => return Ok(None),
        };
        Ok(self.json(schema)?.map(|json| format!("{native} | {json}")))
    }

    fn gemma_value(&mut self, schema: &'a Value, depth: usize) -> Written {
        if !self.lark.is_token(GEMMA_QUOTE) {
            return Ok(None);
        }
        let quote = self.lark.marker(GEMMA_QUOTE);
        Ok(if let Some(texts) = bare_strings(schema) {
            Some(format!("{quote} {} {quote}", self.lark.terminal(texts)))
        } else if is_any(schema, "string") {
            let text = self.lark.terminal(r#"/(?s:.+)/ & ~/(?s:.*<\|"\|>.*)/"#);
            let null = if schema["type"].is_array() { self.json(schema)? } else { None };
            Some(format!("{quote} {text}? {quote}{}", null.map_or(String::new(), |json| format!(" | {json}"))))
        } else if schema["type"] == "array" && has_only(schema, &["type", "items"]) && schema["items"].is_object() {
            self.value(&schema["items"], depth + 1)?.map(|item| format!(r#""[" ({item} ("," {item})*)? "]""#))
        } else if named_properties(schema).is_some_and(|properties| !properties.is_empty()) {
            self.members(schema, depth)?.map(|members| format!(r#""{{" {members} "}}""#))
        } else {
            None
        })
    }

    fn json(&mut self, schema: &Value) -> Written {
        if self.spare_bytes == 0 {
            return Ok(None);
        }
        let schema = standing_alone(schema, self.root).filter(|schema| self.spend(schema));
        schema.map(|schema| self.lark.json(&schema)).transpose()
    }

    /// Takes room for a schema, and says whether there was enough.
    fn spend(&mut self, schema: &Value) -> bool {
        if self.spare_bytes > 0 {
            self.spare_bytes = self.spare_bytes.saturating_sub(schema.to_string().len());
        }
        self.spare_bytes > 0
    }
}

/// The strings that a schema lists, as alternatives, if none needs an escape.
fn bare_strings(schema: &Value) -> Option<String> {
    let is_bare = |string: &&str| !string.is_empty() && !string.contains(['\'', '\\', '<']);
    let strings = strings_of(schema).filter(|strings| strings.iter().all(is_bare))?;
    Some(format!("({})", Vec::from_iter(strings.into_iter().map(literal)).join(" | ")))
}
