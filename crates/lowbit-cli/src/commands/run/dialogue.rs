use std::io::{self, Write};

use anyhow::{Result, ensure};
use lowbit_model::{ChatOptions, Message, Role, Tokenizer};

/// What has been said so far. A model without a template continues each text alone.
#[derive(Clone)]
pub struct Dialogue<'a> {
    pub tokenizer: &'a Tokenizer,
    /// It is never forgotten.
    pub system: Option<Message>,
    pub messages: Vec<Message>,
    pub options: ChatOptions,
    pub raw: bool,
    /// The most tokens in a prompt and its reply.
    pub context: usize,
}

impl Dialogue<'_> {
    pub fn prompt(&mut self, text: &str) -> Result<Vec<u32>> {
        if self.raw || !self.tokenizer.has_chat_template() {
            self.messages.clear();
            return Ok(self.tokenizer.encode_with_controls(text)?);
        }
        self.messages.push(Message::new(Role::User, text));
        self.encode()
    }

    /// The prompt with one more message. Old turns make room for it.
    pub fn take_turn(&mut self, text: &str) -> Result<Vec<u32>> {
        let turns = self.messages.len();
        let mut prompt = self.prompt(text)?;
        while prompt.len() >= self.context && self.forget_oldest_turn() {
            prompt = self.encode()?;
        }
        self.require_room(prompt.len() + 1)?;
        if (1..=turns).contains(&self.messages.len()) {
            writeln!(io::stderr(), "(the context is full, so the oldest turns are forgotten)")?;
        }
        Ok(prompt)
    }

    pub fn require_room(&self, tokens: usize) -> Result<()> {
        ensure!(tokens <= self.context, "{tokens} tokens do not fit the context of {}", self.context);
        Ok(())
    }

    fn encode(&self) -> Result<Vec<u32>> {
        let messages: Vec<_> = self.system.iter().chain(&self.messages).cloned().collect();
        Ok(self.tokenizer.encode_chat_with(&messages, &self.options)?)
    }

    fn forget_oldest_turn(&mut self) -> bool {
        self.messages.len() > 2 && self.messages.drain(..2).count() == 2
    }
}
