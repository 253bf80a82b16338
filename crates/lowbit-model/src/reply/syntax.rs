//! How a model marks its reasoning and its tool calls, which its chat template shows.

use super::calls::CallFormat;
use crate::Tokenizer;

/// What opens and what closes reasoning: in Qwen and most others, and in Mistral.
const REASONING: [[&str; 2]; 2] = [["<think>", "</think>"], ["[THINK]", "[/THINK]"]];

/// The markers in a model's replies.
#[derive(Clone, Debug, Default)]
pub struct Syntax {
    pub(super) reasoning: Option<[&'static str; 2]>,
    pub(super) calls: Option<CallFormat>,
    /// The markers that are one token each.
    pub(super) tokens: Vec<(u32, &'static str)>,
}

impl Syntax {
    /// That of a tokenizer's chat template.
    pub fn of(tokenizer: &Tokenizer) -> Self {
        let shows = |text: &str| tokenizer.template_mentions(text);
        let is_known = |[open, close]: &[&str; 2]| shows(open) || shows(close) || tokenizer.token_id(open).is_some();
        let reasoning = REASONING.into_iter().find(is_known);
        let calls = CallFormat::shown_by(shows);
        let markers = reasoning.into_iter().flatten().chain(calls.into_iter().flat_map(CallFormat::markers).copied());
        let tokens = markers.filter_map(|marker| Some((tokenizer.token_id(marker)?, marker))).collect();
        Self { reasoning, calls, tokens }
    }

    /// Whether the template has a way to call tools that lowbit knows.
    pub fn has_tools(&self) -> bool {
        self.calls.is_some()
    }

    /// Whether the template can show several calls in one turn.
    pub fn has_parallel_calls(&self) -> bool {
        self.calls != Some(CallFormat::Llama)
    }

    /// The tokens that open and close reasoning, if each is one.
    pub fn reasoning_tokens(&self) -> Option<[u32; 2]> {
        let [open, close] = self.reasoning?;
        Some([self.token(open)?, self.token(close)?])
    }

    /// The token that opens tool calls, if it is one and they are JSON.
    pub fn json_call_token(&self) -> Option<u32> {
        self.calls.filter(|format| format.is_json()).and_then(|format| self.token(format.markers()[0]))
    }

    /// Whether the template has already opened the reasoning at the end of `prompt`.
    pub fn is_thinking_after(&self, tokenizer: &Tokenizer, prompt: &[u32]) -> bool {
        self.reasoning_tokens().is_some_and(|[open, _]| last_word(tokenizer, prompt) == Some(open))
    }

    /// Whether the model is one that opens its reasoning itself, and the template has not closed it in `prompt`. Many
    /// that never reason have the tokens too.
    pub fn may_think_after(&self, tokenizer: &Tokenizer, prompt: &[u32]) -> bool {
        let opens_it = ["enable_thinking", "[THINK]"].into_iter().any(|sign| tokenizer.template_mentions(sign));
        opens_it && self.reasoning_tokens().is_some_and(|[_, close]| last_word(tokenizer, prompt) != Some(close))
    }

    fn token(&self, marker: &str) -> Option<u32> {
        self.tokens.iter().find(|(_, known)| *known == marker).map(|&(token, _)| token)
    }
}

/// The last token that is not white space.
fn last_word(tokenizer: &Tokenizer, prompt: &[u32]) -> Option<u32> {
    let is_blank = |token| tokenizer.token_bytes(token).is_some_and(|bytes| bytes.trim_ascii().is_empty());
    prompt.iter().copied().rfind(|&token| !is_blank(token))
}
