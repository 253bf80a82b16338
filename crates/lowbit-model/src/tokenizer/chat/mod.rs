//! A conversation as the tokens that the model's Jinja template makes of it, as in `transformers`'
//! `apply_chat_template`.

mod input;
mod jinja;
mod python;
mod signs;
mod source;
mod tojson;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

pub use input::{ChatOptions, Json, Message, Role};
use minijinja::Value;

use self::jinja::copy_with;
use self::signs::Tags;
use super::Tokenizer;
use super::pipeline::Mode;
use super::stand_ins::StandIns;
use crate::{Error, Result};

pub(super) const DEFAULT_TEMPLATE: &str = "default";
/// The template that some models have for conversations with tools.
const TOOL_TEMPLATE: &str = "tool_use";

type Variables<'a> = BTreeMap<&'a str, Value>;

impl Tokenizer {
    /// Whether the model comes with a chat template. A base model does not.
    pub fn has_chat_template(&self) -> bool {
        !self.templates.is_empty()
    }

    /// Whether the source of a chat template holds `text`, such as the name of a setting.
    pub fn template_mentions(&self, text: &str) -> bool {
        self.templates.values().any(|source| source.contains(text))
    }

    /// The tokens of `messages` and of the opening of the model's reply.
    ///
    /// A message stays text: the spelling of a control token in it does not become that token.
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>> {
        self.encode_chat_with(messages, &ChatOptions::default())
    }

    /// As [`encode_chat`](Self::encode_chat), with tools, documents or settings. Their text stays text too.
    pub fn encode_chat_with(&self, messages: &[Message], options: &ChatOptions) -> Result<Vec<u32>> {
        let (text, stand_ins) = self.render_disguised(messages, options)?;
        let tokens = self.encode_bare(&text, Mode::Chat(&stand_ins))?;
        Ok(if self.prefixes_chats { self.with_prefix(tokens) } else { tokens })
    }

    /// What the template makes of a conversation, for people to read. To encode this text would turn a control token's
    /// spelling in a message into that token.
    pub fn render_chat(&self, messages: &[Message], options: &ChatOptions) -> Result<String> {
        let (text, stand_ins) = self.render_disguised(messages, options)?;
        Ok(stand_ins.restore(&text))
    }

    fn render_disguised(&self, messages: &[Message], options: &ChatOptions) -> Result<(String, Arc<StandIns>)> {
        let source = self.template_for(options)?;
        let mut inputs = options.variables();
        inputs.insert("messages", messages.iter().map(Message::to_value).collect());

        let mut taken: BTreeSet<_> = StandIns::taken_by(source).collect();
        taken.extend(self.special_tokens.values().flat_map(|spelling| StandIns::taken_by(spelling)));
        let mut input_bytes = 0;
        for input in inputs.values() {
            let mut survey = |leaf: &Value| {
                let text = leaf.as_str().unwrap_or_default();
                taken.extend(StandIns::taken_by(text));
                input_bytes += text.len();
                Value::UNDEFINED
            };
            copy_with(input, &mut survey, None).map_err(template_error)?;
        }
        let stand_ins = Arc::new(StandIns::new(self.pipeline.controls.values().cloned().collect(), &taken)?);

        let render = |inputs: &Variables| {
            let special_tokens = self.special_tokens.iter().map(|(name, spelling)| (name.as_str(), spelling.into()));
            let mut variables: Variables = special_tokens.chain(inputs.clone()).collect();
            let edited = inputs["messages"].try_iter().map_err(template_error)?;
            variables.insert(
                "messages",
                messages.iter().zip(edited).map(|(message, value)| message.joined(value)).collect(),
            );
            let text = jinja::render(source, Value::from_pairs(variables), input_bytes, stand_ins.clone());
            text.map_err(|cause| Error::Template(stand_ins.restore(&cause)))
        };
        let disguised = edit_texts(&inputs, |text| stand_ins.disguise(text))?;
        let text = render(&disguised)?;

        let tags = Tags::of(source);
        let harmless = edit_texts(&disguised, |text| tags.without_signs(text))?;
        if harmless != disguised && stand_ins.count_controls(&text) > stand_ins.count_controls(&render(&harmless)?) {
            return Err(Error::Template("it would put a control token together from the text of its input".into()));
        }
        Ok((text, stand_ins))
    }

    fn template_for(&self, options: &ChatOptions) -> Result<&str> {
        let for_tools = self.templates.get(TOOL_TEMPLATE).filter(|_| options.has_tools());
        match for_tools.or(self.templates.get(DEFAULT_TEMPLATE)) {
            Some(source) => Ok(source),
            None if self.templates.is_empty() => Err(Error::Template("the model has none".into())),
            None => {
                let names = Vec::from_iter(self.templates.keys());
                Err(Error::Template(format!("the model has {names:?}, but none named {DEFAULT_TEMPLATE:?}")))
            }
        }
    }
}

/// `variables` with every key and every string in them edited.
fn edit_texts<'a>(variables: &Variables<'a>, edit: impl Fn(&str) -> String) -> Result<Variables<'a>> {
    let mut leaf = |leaf: &Value| leaf.as_str().map_or(leaf.clone(), |text| edit(text).into());
    let edited = variables.iter().map(|(&name, value)| Ok((name, copy_with(value, &mut leaf, None)?)));
    edited.collect::<Result<_, _>>().map_err(template_error)
}

fn template_error(error: minijinja::Error) -> Error {
    Error::Template(error.to_string())
}
