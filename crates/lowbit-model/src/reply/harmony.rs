//! gpt-oss's harmony format. A reply is a run of messages, each `<|start|>HEADER<|message|>BODY<|end|>`.
//!
//! A header names the message's channel, and for a call its recipient. The markers count only as tokens, so a body may
//! spell them.

use std::mem;

use super::calls::call;
use super::{Part, content};

pub(super) const START: &str = "<|start|>";
pub(super) const CHANNEL: &str = "<|channel|>";
const MESSAGE: &str = "<|message|>";
const CONSTRAIN: &str = "<|constrain|>";
const END: &str = "<|end|>";
pub(super) const MARKERS: [&str; 5] = [START, CHANNEL, MESSAGE, CONSTRAIN, END];

#[derive(Default)]
enum State {
    /// Before any marker. What comes may be a recipient, or an answer from a model that has forgotten the format.
    #[default]
    Start,
    Header,
    Reasoning,
    Content,
    /// The arguments of this function, which are held until they end.
    Call(String),
}

#[derive(Default)]
pub(super) struct Harmony {
    state: State,
    held: String,
    may_call: bool,
    /// Whether there has been any reasoning, and any content.
    has_begun: [bool; 2],
    /// Whether the body is still empty.
    is_new: bool,
}

impl Harmony {
    pub fn new(may_call: bool) -> Self {
        Self { may_call, ..Self::default() }
    }

    pub fn push(&mut self, text: &str) -> Vec<Part> {
        let is_content = match self.state {
            _ if text.is_empty() => return Vec::new(),
            State::Reasoning => false,
            State::Content => true,
            State::Start | State::Header | State::Call(_) => {
                self.held += text;
                return Vec::new();
            }
        };
        // Two messages of one kind are paragraphs of one text.
        let has_begun = mem::replace(&mut self.has_begun[usize::from(is_content)], true);
        let text = if mem::take(&mut self.is_new) && has_begun { format!("\n\n{text}") } else { text.into() };
        vec![if is_content { Part::Content(text) } else { Part::Reasoning(text) }]
    }

    /// Takes one of [`MARKERS`].
    pub fn push_marker(&mut self, marker: &str) -> Vec<Part> {
        let is_in_a_body = !matches!(self.state, State::Start | State::Header);
        if is_in_a_body || marker == END {
            return self.finish();
        }
        if marker == MESSAGE {
            let header = mem::take(&mut self.held);
            self.state = self.body_after(&header);
            self.is_new = true;
        } else {
            self.held.push(' ');
            self.state = State::Header;
        }
        Vec::new()
    }

    /// Ends the message that is under way.
    pub fn finish(&mut self) -> Vec<Part> {
        let held = mem::take(&mut self.held);
        match mem::replace(&mut self.state, State::Header) {
            State::Call(name) => match call(&name, held.trim()) {
                Some(call) => vec![Part::ToolCall(call)],
                None => content(held),
            },
            State::Start if !held.trim_start().starts_with("to=") => content(held),
            _ => Vec::new(),
        }
    }

    fn body_after(&self, header: &str) -> State {
        let mut words = header.split_whitespace();
        match words.clone().find_map(|word| word.strip_prefix("to=functions.")) {
            Some(name) if self.may_call => State::Call(name.into()),
            _ if words.any(|word| word == "analysis") => State::Reasoning,
            _ => State::Content,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;
    use crate::reply::tests::{pieces, summary};

    /// A marker's token is `‹name›` here. Each case has whether it may call, and then its reasoning, content and calls.
    #[rustfmt::skip]
    const CASES: &[(&str, bool, [&str; 3])] = &[
        ("‹channel›analysis‹message›Hm, é.‹end›‹start›assistant‹channel›final‹message›Yes <|end|>",
            true, ["Hm, é.", "Yes <|end|>", ""]),
        ("‹channel›commentary‹message›Wait.‹end›‹start›assistant‹channel›commentary to=functions.f ‹constrain›json‹message›{\"a\":1}",
            true, ["", "Wait.", "f{\"a\":1}"]),
        (" to=functions.f‹channel›commentary json‹message›{}", true, ["", "", "f{}"]),
        ("‹channel›analysis to=functions.f‹message›{}‹end›‹start›assistant‹channel›final‹message›Done", true, ["", "Done", "f{}"]),
        ("‹channel›commentary to=functions.f‹message›{}", false, ["", "{}", ""]),
        ("‹channel›commentary to=functions.f‹message›{\"a", true, ["", "{\"a", ""]),
        ("‹channel›analysis‹message›A‹end›‹start›assistant‹channel›analysis‹message›B‹end›‹start›assistant‹channel›fin",
            true, ["A\n\nB", "", ""]),
        ("‹channel›final ‹constrain›json‹message›[1]", true, ["", "[1]", ""]),
        ("No header.", true, ["", "No header.", ""]),
    ];

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]
        #[test]
        fn a_reply_reads_the_same_wherever_it_is_cut(cuts in prop::collection::btree_set(0..30_usize, 0..20)) {
            for &(text, may_call, expected) in CASES {
                let mut harmony = Harmony::new(may_call);
                let mut parts = Vec::new();
                for (index, run) in text.split(['‹', '›']).enumerate() {
                    if index % 2 == 1 {
                        parts.extend(harmony.push_marker(&format!("<|{run}|>")));
                    } else {
                        parts.extend(pieces(run, &cuts).into_iter().flat_map(|piece| harmony.push(piece)));
                    }
                }
                parts.extend(harmony.finish());
                prop_assert_eq!(summary(parts), expected);
            }
        }
    }
}
