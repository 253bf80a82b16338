//! A conversation as the tokens that the model's Jinja template makes of it.

use chrono::Local;
use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, ErrorKind, Value, context};

use super::{Tokenizer, Vocabulary};
use crate::{Error, Result};

/// Who speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// Standing instructions.
    System,
    /// The person.
    User,
    /// The model.
    Assistant,
}

impl Role {
    fn name(self) -> &'static str {
        match self {
            Self::System => "system",
            Self::User => "user",
            Self::Assistant => "assistant",
        }
    }
}

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    role: Role,
    content: String,
}

impl Message {
    /// A turn in which `role` says `content`.
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self { role, content: content.into() }
    }
}

pub(super) struct Template {
    source: String,
    bos: String,
    eos: String,
}

/// A template comes with a downloaded file, so it may not run for ever. Real ones take some hundred steps a message.
const STEPS: u64 = 10_000_000;

impl Template {
    pub fn new(vocabulary: &Vocabulary) -> Option<Self> {
        let spell = |id: Option<u32>| id.map(|id| vocabulary.tokens.texts[id as usize].to_owned()).unwrap_or_default();
        let (bos, eos) = (spell(vocabulary.markers.bos), spell(vocabulary.markers.ends.first().copied()));
        Some(Self { source: vocabulary.template.clone()?, bos, eos })
    }

    /// Renders with the settings and helpers that `transformers` gives its templates.
    fn render(&self, messages: Vec<Value>) -> Result<String, minijinja::Error> {
        let mut jinja = Environment::new();
        jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.set_fuel(Some(STEPS));
        jinja.add_function("raise_exception", |message: String| -> Result<(), minijinja::Error> {
            Err(minijinja::Error::new(ErrorKind::InvalidOperation, message))
        });
        jinja.add_function("strftime_now", |format: String| {
            let mut text = String::new();
            let written = Local::now().format(&format).write_to(&mut text);
            written.map(|()| text).map_err(|_| minijinja::Error::new(ErrorKind::InvalidOperation, "bad date format"))
        });
        let (bos_token, eos_token) = (self.bos.as_str(), self.eos.as_str());
        jinja.render_str(&self.source, context! { messages, bos_token, eos_token, add_generation_prompt => true })
    }
}

impl Tokenizer {
    /// Whether the model comes with a chat template. A base model does not.
    pub fn has_chat_template(&self) -> bool {
        self.template.is_some()
    }

    /// The tokens of `messages` and of the opening of the model's reply.
    ///
    /// A message stays text: the spelling of a control token in it does not become that token.
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>> {
        let template = self.template.as_ref().ok_or_else(|| Error::Template("the model has none".into()))?;

        // While the template runs, such a spelling is hidden as its number between two marks that occur nowhere else.
        let texts = || messages.iter().map(|message| &message.content).chain([&template.source]);
        let mark = (('\u{fdd0}'..='\u{fdef}').chain('\u{f0000}'..=char::MAX))
            .find(|&mark| !texts().any(|text| text.contains(mark)))
            .ok_or_else(|| Error::Template("the messages hold every private-use character".into()))?;
        let mut hidden = Vec::new();
        let mut hide = |spelling: &str| {
            hidden.push(spelling.to_owned());
            format!("{mark}{}{mark}", hidden.len() - 1)
        };
        let messages = (messages.iter())
            .map(|m| context! { role => m.role.name(), content => self.controls.replace(&m.content, &mut hide) })
            .collect();

        let rendered = template.render(messages).map_err(|e| Error::Template(e.to_string()))?;
        self.encode_markup(&rendered, |text| {
            let reveal = |number: &str| hidden.get(number.parse::<usize>().ok()?).map(String::as_str);
            text.split(mark).enumerate().map(|(i, part)| reveal(part).filter(|_| i % 2 == 1).unwrap_or(part)).collect()
        })
    }
}
