//! Text that no template can make a control token of.
//!
//! A template that edits a message can put a control token together, as by deleting `/think` from `<|im_/thinkend|>`.
//! That shows when it runs again on messages without the signs that such tokens are made of: it then writes fewer.

use std::collections::HashSet;

const SIGNS: [char; 4] = ['<', '[', '|', '｜'];
const MAX_TAG_CHARS: usize = 64;

/// The tags, such as `</think>`, that a template names. It may look for them in a message, so they keep their signs.
pub(super) struct Tags<'a>(HashSet<&'a str>);

impl<'a> Tags<'a> {
    pub fn of(template: &'a str) -> Self {
        Self(template.match_indices(SIGNS).filter_map(|(at, _)| leading_tag(&template[at..])).collect())
    }

    /// `text` with U+FFFD for each sign that opens none of the tags.
    pub fn without_signs(&self, text: &str) -> String {
        let opens_a_tag = |at: usize| leading_tag(&text[at..]).is_some_and(|tag| self.0.contains(tag));
        let blank = |(at, c)| if SIGNS.contains(&c) && !opens_a_tag(at) { char::REPLACEMENT_CHARACTER } else { c };
        text.char_indices().map(blank).collect()
    }
}

fn leading_tag(text: &str) -> Option<&str> {
    let closing = match text.chars().next()? {
        '<' => '>',
        '[' => ']',
        _ => return None,
    };
    let (end, _) = text.char_indices().take(MAX_TAG_CHARS).find(|&(_, c)| c == closing)?;
    Some(&text[..=end])
}
