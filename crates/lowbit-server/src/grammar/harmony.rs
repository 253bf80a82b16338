//! Grammars for a whole reply in gpt-oss's harmony format, from the end of its first role on.

use serde_json::Value;

use super::calls::name_and_parameters;
use super::lark::{Lark, literal};
use super::schema::is_plain_name;
use crate::error::{ApiError, Result};
use crate::tools::Tools;

/// It cannot hold a marker, since those have no text.
const FREE_TEXT: &str = "/(?s:.+)/?";

/// Any reasoning, and then a final message that follows `schema`.
pub fn answer(lark: &mut Lark, schema: &Value) -> Result<String> {
    let reasoning = whole_message(lark, "analysis");
    let rest = json_after_channel(lark, schema)?;
    Ok(format!(r#"{reasoning}? {} "final" {rest}"#, lark.marker("<|channel|>")))
}

/// Any reasoning, and then a call. Unless one is required, a preamble may come first, or an answer in its place.
pub fn calls(lark: &mut Lark, tools: &Tools) -> Result<String> {
    let channel = lark.marker("<|channel|>");
    let mut endings = Vec::new();
    for tool in tools.callable() {
        let (name, parameters) = name_and_parameters(tool);
        if !is_plain_name(name) {
            return Err(ApiError::invalid("tools", "with this model, a name may have only letters, digits and _ - ."));
        }
        let recipient = literal(format!(" to=functions.{name}"));
        let rest = json_after_channel(lark, &parameters)?;
        endings.push(format!(r#"({recipient} {channel} "commentary" | {channel} "commentary" {recipient}) {rest}"#));
    }
    let mut before = format!("{}?", whole_message(lark, "analysis"));
    if tools.required.is_none() {
        before += &format!(" {}?", whole_message(lark, "commentary"));
        endings.push(format!(r#"{channel} "final" {} {FREE_TEXT}"#, lark.marker("<|message|>")));
    }
    Ok(format!("{before} {}", lark.any_of(&endings)))
}

/// A message of free text, and the role of the next.
fn whole_message(lark: &mut Lark, name: &str) -> String {
    let [channel, message, end, start] =
        ["<|channel|>", "<|message|>", "<|end|>", "<|start|>"].map(|it| lark.marker(it));
    lark.rule(format!(r#"{channel} "{name}" {message} {FREE_TEXT} {end} {start} "assistant""#))
}

/// The rest of a header, which may name the body's type, and the body.
fn json_after_channel(lark: &mut Lark, schema: &Value) -> Result<String> {
    let [constrain, message] = ["<|constrain|>", "<|message|>"].map(|marker| lark.marker(marker));
    Ok(format!(r#"(" " {constrain}? "json" | {constrain} "json")? {message} {}"#, lark.json(schema)?))
}
