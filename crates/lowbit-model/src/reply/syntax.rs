//! How a model marks its reasoning and its tool calls, which its chat template shows.

use super::calls::CallFormat;
use crate::Tokenizer;

/// The markers around reasoning.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Reasoning {
    pub open: &'static str,
    /// A word that follows `open`, and is no part of the reasoning.
    pub label: &'static str,
    pub close: &'static str,
}

pub(super) const THINK: Reasoning = Reasoning { open: "<think>", label: "", close: "</think>" };
pub(super) const GEMMA: Reasoning = Reasoning { open: "<|channel>", label: "thought", close: "<channel|>" };
const MISTRAL: Reasoning = Reasoning { open: "[THINK]", label: "", close: "[/THINK]" };

/// Granite 3.3 puts these around the answer that follows its reasoning.
pub(super) const RESPONSE: [&str; 2] = ["<response>", "</response>"];

/// The markers in a model's replies.
#[derive(Clone, Debug, Default)]
pub struct Syntax {
    pub(super) reasoning: Option<Reasoning>,
    pub(super) calls: Option<CallFormat>,
    /// Whether an answer may lie between the tags of [`RESPONSE`].
    pub(super) wraps_answers: bool,
    /// The markers that are one token each.
    pub(super) tokens: Vec<(u32, &'static str)>,
}

impl Syntax {
    /// That of a tokenizer's chat template.
    pub fn of(tokenizer: &Tokenizer) -> Self {
        let shows = |text: &str| tokenizer.template_mentions(text);
        let is_token = |text: &str| tokenizer.token_id(text).is_some();
        let calls = CallFormat::shown_by(shows, is_token);
        let is_known = |&Reasoning { open, close, .. }: &Reasoning| shows(open) || shows(close) || is_token(open);
        let reasoning =
            [GEMMA, THINK, MISTRAL].into_iter().find(is_known).filter(|_| calls != Some(CallFormat::Harmony));
        let markers = reasoning.into_iter().flat_map(|markers| [markers.open, markers.close]);
        let markers = markers.chain(calls.into_iter().flat_map(CallFormat::markers).copied());
        let tokens = markers.filter_map(|marker| Some((tokenizer.token_id(marker)?, marker))).collect();
        Self { reasoning, calls, wraps_answers: shows(RESPONSE[0]), tokens }
    }

    /// The template's way to call tools, if it has one that lowbit knows.
    pub fn call_format(&self) -> Option<CallFormat> {
        self.calls
    }

    /// Whether the template can show several calls in one turn.
    pub fn has_parallel_calls(&self) -> bool {
        !matches!(self.calls, Some(CallFormat::Llama | CallFormat::Harmony))
    }

    /// Whether a reply comes in channels, as those of gpt-oss and Gemma 4 do. Its bare text would then run their names, the
    /// reasoning and the answer together, so it needs [`Reply::in_chat`](super::Reply::in_chat).
    pub fn has_channels(&self) -> bool {
        self.calls == Some(CallFormat::Harmony) || self.reasoning == Some(GEMMA)
    }

    /// The token of one of the model's markers, if it is one.
    pub fn token(&self, marker: &str) -> Option<u32> {
        self.tokens.iter().find(|(_, known)| *known == marker).map(|&(token, _)| token)
    }

    /// The marker that `token` is, if it is one.
    pub fn marker(&self, token: u32) -> Option<&'static str> {
        self.tokens.iter().find(|(known, _)| *known == token).map(|&(_, marker)| marker)
    }

    /// The tokens that open and close reasoning, if each is one.
    pub fn reasoning_tokens(&self) -> Option<[u32; 2]> {
        let Reasoning { open, close, .. } = self.reasoning?;
        Some([self.token(open)?, self.token(close)?])
    }

    /// Whether the template has already opened the reasoning at the end of `prompt`.
    pub fn is_thinking_after(&self, tokenizer: &Tokenizer, prompt: &[u32]) -> bool {
        let Some((reasoning, [open, _])) = self.reasoning.zip(self.reasoning_tokens()) else { return false };
        text_after(tokenizer, prompt, open).is_some_and(|text| text.trim_ascii() == reasoning.label.as_bytes())
    }

    /// Whether the model is one that opens its reasoning itself, and the template has not closed it in `prompt`. Many
    /// that never reason have the tokens too.
    pub fn may_think_after(&self, tokenizer: &Tokenizer, prompt: &[u32]) -> bool {
        let signs = ["enable_thinking", "preserve_thinking", MISTRAL.open];
        let is_closed = |close| text_after(tokenizer, prompt, close).is_some_and(|text| text.trim_ascii().is_empty());
        signs.into_iter().any(|sign| tokenizer.template_mentions(sign))
            && self.reasoning_tokens().is_some_and(|[_, close]| !is_closed(close))
    }
}

/// The text after the last `marker` in `prompt`, unless a special token has come since.
fn text_after(tokenizer: &Tokenizer, prompt: &[u32], marker: u32) -> Option<Vec<u8>> {
    let after = &prompt[prompt.iter().rposition(|&token| token == marker)? + 1..];
    after.iter().map(|&token| tokenizer.token_bytes(token)).collect::<Option<Vec<_>>>().map(|texts| texts.concat())
}
