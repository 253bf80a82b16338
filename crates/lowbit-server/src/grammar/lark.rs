//! A grammar as it is written. Each method gives an expression, which may stand in the body of a later rule.

use std::fmt::Display;

use lowbit_model::CallFormat;
use serde_json::Value;

use super::schema::json_rule;
use crate::Shared;
use crate::error::Result;

/// Gemma 4's strings lie between two of these.
pub const GEMMA_QUOTE: &str = "<|\"|>";

pub struct Lark<'a> {
    shared: &'a Shared,
    /// The request's field that it comes from.
    pub param: &'static str,
    rules: Vec<String>,
}

impl<'a> Lark<'a> {
    pub fn new(shared: &'a Shared, param: &'static str) -> Self {
        Self { shared, param, rules: Vec::new() }
    }

    pub fn rule(&mut self, body: impl Display) -> String {
        self.define("rule", "", body)
    }

    /// A terminal that ends at its first match.
    pub fn shortest(&mut self, body: impl Display) -> String {
        self.define("rule", "[lazy]", body)
    }

    pub fn terminal(&mut self, body: impl Display) -> String {
        self.define("TERMINAL", "", body)
    }

    pub fn any_of(&mut self, alternatives: &[String]) -> String {
        self.rule(alternatives.join(" | "))
    }

    pub fn json(&mut self, schema: &Value) -> Result<String> {
        Ok(self.rule(json_rule(self.param, schema)?))
    }

    /// One of the model's markers: its token if that has no text, and otherwise its spelling.
    pub fn marker(&self, marker: &str) -> String {
        match self.shared.syntax.token(marker).filter(|&token| text_of(self.shared, token).is_none()) {
            Some(token) => format!("<[{token}]>"),
            None => literal(marker),
        }
    }

    pub fn is_token(&self, marker: &str) -> bool {
        self.shared.syntax.token(marker).is_some()
    }

    pub fn finish(self, start: &str) -> String {
        format!("start: {start}\n{}", self.rules.concat())
    }

    fn define(&mut self, kind: &str, options: &str, body: impl Display) -> String {
        let name = format!("{kind}{}", self.rules.len());
        self.rules.push(format!("{name}{options}: {body}\n"));
        name
    }
}

/// Lark's strings are JSON's, so the text stays text.
pub fn literal(text: impl Display) -> String {
    // Its lexer refuses a bare DEL, which JSON need not escape.
    Value::from(text.to_string()).to_string().replace('\u{7f}', "\\u007f")
}

/// The text that a grammar takes a token for. A marker that ends free text has none, even where the model prints it.
pub fn text_of(shared: &Shared, token: u32) -> Option<Vec<u8>> {
    let Shared { syntax, server, .. } = shared;
    let ends_free_text = match syntax.call_format() {
        Some(CallFormat::Harmony) => syntax.marker(token).is_some(),
        _ => syntax.marker(token) == Some(GEMMA_QUOTE),
    };
    let is_text = !ends_free_text && !server.tokenizer.is_end(token);
    server.tokenizer.token_bytes(token).filter(|bytes| is_text && !bytes.is_empty())
}
