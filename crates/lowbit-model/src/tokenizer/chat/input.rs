//! What a chat template is given.

use std::collections::BTreeMap;
use std::str::FromStr;

use minijinja::Value;
use minijinja::value::{Serde, ValueKind};
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// A JSON value whose objects keep the order of their keys, because a template prints them in that order.
///
/// Parse it from text, or deserialize it as part of a request. A `serde_json::Value` has sorted its keys by then,
/// unless its `preserve_order` feature is on.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(transparent)]
pub struct Json(Value);

impl Json {
    fn of(value: impl Serialize) -> Self {
        Self(Serde(value).into())
    }
}

impl FromStr for Json {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        serde_json::from_str(text).map_err(|cause| Error::Argument(format!("not valid JSON: {cause}")))
    }
}

/// Who speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Role {
    /// Standing instructions.
    System,
    /// The person.
    User,
    /// The model.
    Assistant,
    /// A tool that the model called, with its result.
    Tool,
}

/// One turn of a conversation.
///
/// It deserializes from any JSON object with a `role`. The template sees every field, such as `tool_calls`,
/// `reasoning_content`, or a `content` that is a list of parts.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "Json")]
pub struct Message {
    fields: Vec<(Value, Value)>,
    /// What goes around the field [`MARKED`].
    markers: Option<[&'static str; 2]>,
}

/// The field that holds a message's marked text, while it is disguised with the rest.
const MARKED: &str = "lowbit_marked";

impl Message {
    /// A turn in which `role` says `content`.
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self { fields: Vec::new(), markers: None }.with("role", role).with("content", content.into())
    }

    /// This turn with one more field, or with another value in it.
    pub fn with(mut self, field: &str, value: impl Serialize) -> Self {
        self.fields.push((field.into(), Json::of(value).0));
        self
    }

    /// This turn with `text` after its content, between two markers that may be control tokens. The text stays text.
    ///
    /// It is for the tool calls of a model whose template does not write those.
    pub fn with_marked(self, markers: [&'static str; 2], text: &str) -> Self {
        Self { markers: Some(markers), ..self.with(MARKED, text) }
    }

    pub(super) fn to_value(&self) -> Value {
        Value::from_pairs(self.fields.iter().cloned())
    }

    /// `value` is an edited [`to_value`](Self::to_value). This moves its marked text into its content.
    pub(super) fn joined(&self, value: Value) -> Value {
        let Some([open, close]) = self.markers else { return value };
        let [content, marked] = ["content", MARKED].map(|field| value.get_attr(field).unwrap_or_default());
        let content = [content.as_str().unwrap_or_default(), open, marked.as_str().unwrap_or_default(), close].concat();
        let fields = value.as_object().and_then(|object| object.try_iter_pairs()).into_iter().flatten();
        Value::from_pairs(
            fields.filter(|(key, _)| key.as_str() != Some(MARKED)).chain([("content".into(), content.into())]),
        )
    }
}

impl TryFrom<Json> for Message {
    type Error = Error;

    fn try_from(Json(object): Json) -> Result<Self> {
        let has_role = object.get_attr("role").is_ok_and(|role| role.kind() == ValueKind::String);
        let fields = object.as_object().and_then(|object| object.try_iter_pairs()).filter(|_| has_role);
        let fields = fields.ok_or_else(|| Error::Argument("a message needs a role".into()))?;
        Ok(Self { fields: fields.collect(), markers: None })
    }
}

/// What a template gets beside the messages: the keyword arguments of `transformers`' `apply_chat_template`.
///
/// It deserializes from a JSON object of them.
///
/// ```
/// use lowbit_model::{ChatOptions, Json};
///
/// let tool: Json = r#"{"type": "function", "function": {"name": "now", "parameters": {}}}"#.parse()?;
/// let options = ChatOptions::default().tools([tool]).set("enable_thinking", false);
/// # Ok::<(), lowbit_model::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(transparent)]
pub struct ChatOptions(BTreeMap<String, Json>);

impl ChatOptions {
    /// The JSON schemas of the tools that the model may call.
    pub fn tools(self, tools: impl IntoIterator<Item = Json>) -> Self {
        self.set("tools", Vec::from_iter(tools))
    }

    /// Documents to answer from, each an object with a `title` and a `text` as a rule.
    pub fn documents(self, documents: impl IntoIterator<Item = Json>) -> Self {
        self.set("documents", Vec::from_iter(documents))
    }

    /// Sets a variable of the template, such as `enable_thinking`. `add_generation_prompt` is true unless it is set.
    pub fn set(mut self, name: &str, value: impl Serialize) -> Self {
        self.0.insert(name.into(), Json::of(value));
        self
    }

    pub(super) fn has_tools(&self) -> bool {
        self.0.get("tools").is_some_and(|tools| !tools.0.is_none())
    }

    pub(super) fn variables(&self) -> BTreeMap<&str, Value> {
        let defaults = [("tools", ().into()), ("documents", ().into()), ("add_generation_prompt", true.into())];
        defaults.into_iter().chain(self.0.iter().map(|(name, value)| (name.as_str(), value.0.clone()))).collect()
    }
}

impl FromStr for ChatOptions {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        serde_json::from_str(text).map_err(|cause| Error::Argument(format!("not a JSON object: {cause}")))
    }
}
