//! Holds a reply to a grammar, token by token.

use std::sync::{Arc, OnceLock};

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use lowbit_model::{Constraint, Error};

use super::lark::text_of;
use crate::Shared;
use crate::error::{ApiError, Result};

/// What all grammars share. It takes a moment to make, so it waits for the first.
#[derive(Default)]
pub struct Grammars(OnceLock<Result<ParserFactory, String>>);

/// Holds a reply to a grammar, once any reasoning is over.
#[derive(Clone)]
pub struct Guide {
    matcher: Matcher,
    phase: Phase,
    /// The tokens that open and close reasoning.
    reasoning: Option<[u32; 2]>,
    /// Whether the reply may open the reasoning.
    may_think: bool,
    /// The token before which the reply is free, and the matcher with which each use of that token starts.
    trigger: Option<(u32, Matcher)>,
    ends: Vec<u32>,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Start,
    Reasoning,
    Free,
    Bound,
}

impl Guide {
    /// `lark` is a grammar, which comes from the field `param`. With a `trigger`, it holds only after that token.
    pub fn new(shared: &Shared, param: &str, lark: String, prompt: &[u32], trigger: Option<u32>) -> Result<Self> {
        let tokenizer = &shared.server.tokenizer;
        let factory = shared.grammars.0.get_or_init(|| factory(shared));
        let factory = factory.as_ref().map_err(|cause| ApiError::invalid(param, cause))?;
        let mut matcher = Matcher::new(factory.create_parser(TopLevelGrammar::from_lark(lark)));
        // The first mask shows a grammar that is too costly, or that allows nothing.
        matcher.compute_mask().map_err(|cause| ApiError::invalid(param, describe(cause)))?;
        let phase = if shared.syntax.is_thinking_after(tokenizer, prompt) { Phase::Reasoning } else { Phase::Start };
        let (reasoning, ends) = (shared.syntax.reasoning_tokens(), tokenizer.end_tokens().collect());
        let may_think = shared.syntax.may_think_after(tokenizer, prompt);
        let trigger = trigger.map(|token| (token, matcher.clone()));
        Ok(Self { matcher, phase, reasoning, may_think, trigger, ends })
    }

    fn answer_phase(&self) -> Phase {
        if self.trigger.is_some() { Phase::Free } else { Phase::Bound }
    }
}

fn factory(shared: &Shared) -> Result<ParserFactory, String> {
    let (tokenizer, vocab) = (&shared.server.tokenizer, shared.server.vocab);
    let ends = Vec::from_iter(tokenizer.end_tokens().filter(|&token| (token as usize) < vocab));
    let &first_end = ends.first().ok_or("the model has no end token, so it cannot end a grammar")?;
    // A grammar never matches the marker, so it allows a token that has no text only by its number.
    let bytes = |token| {
        text_of(shared, token)
            .unwrap_or_else(|| [&[TokTrie::SPECIAL_TOKEN_MARKER], format!("<[{token}]>").as_bytes()].concat())
    };
    let trie = TokTrie::from(&TokRxInfo::new(vocab as u32, first_end), &Vec::from_iter((0..vocab as u32).map(bytes)));
    let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(&ends)));
    let mut factory = ParserFactory::new_simple(&environment).map_err(|cause| cause.to_string())?;
    // Its logs and its fuller errors would hold the reply.
    factory.quiet().limits_mut().verbose_errors = false;
    Ok(factory)
}

fn describe(cause: impl std::fmt::Display) -> String {
    cause.to_string().replace("\n<non-verbose/>", "")
}

fn failure(cause: impl std::fmt::Display) -> Error {
    Error::Argument(format!("the schema cannot be followed: {}", describe(cause)))
}

impl Constraint for Guide {
    fn allow(&mut self, mask: &mut [u32]) -> lowbit_model::Result<()> {
        let is_bound = self.phase == Phase::Bound || (self.phase == Phase::Start && self.trigger.is_none());
        if is_bound {
            let allowed = self.matcher.compute_mask_or_eos().map_err(failure)?;
            mask.iter_mut().zip(allowed.as_slice()).for_each(|(word, bits)| *word = *bits);
        } else {
            mask.fill(!0);
        }
        let mut set = |token: u32, is_allowed: bool| {
            if let Some(word) = mask.get_mut(token as usize / 32) {
                *word = *word & !(1 << (token % 32)) | u32::from(is_allowed) << (token % 32);
            }
        };
        match (self.phase, self.reasoning) {
            (Phase::Start, Some([open, _])) if self.may_think => set(open, true),
            (Phase::Reasoning, _) => self.ends.iter().for_each(|&end| set(end, false)),
            _ => {}
        }
        Ok(())
    }

    fn accept(&mut self, token: u32) -> lowbit_model::Result<()> {
        if self.phase == Phase::Start {
            let opens = self.reasoning.is_some_and(|[open, _]| token == open);
            self.phase = if opens { Phase::Reasoning } else { self.answer_phase() };
        }
        match self.phase {
            Phase::Reasoning if self.reasoning.is_some_and(|[_, close]| token == close) => {
                self.phase = self.answer_phase();
            }
            Phase::Free if self.trigger.as_ref().is_some_and(|(trigger, _)| token == *trigger) => {
                self.phase = Phase::Bound
            }
            Phase::Bound => {
                self.matcher.consume_token(token).map_err(failure)?;
                // Another call may follow.
                if let Some((_, fresh)) = self.trigger.as_ref().filter(|_| self.matcher.is_stopped()) {
                    self.matcher = fresh.clone();
                    self.phase = Phase::Free;
                }
            }
            _ => {}
        }
        Ok(())
    }
}
