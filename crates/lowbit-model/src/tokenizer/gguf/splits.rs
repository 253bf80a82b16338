//! The pre-tokenizers of byte-level BPE, under the names that GGUF gives them.

use tokenizers::SplitDelimiterBehavior::{Isolated, Removed};
use tokenizers::pre_tokenizers::PreTokenizerWrapper as Step;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::digits::Digits;
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};

use crate::tokenizer::guard::invalid;
use crate::{Error, Result};

const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const DIGIT: &str = r"\p{N}";
const LLAMA3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
pub(in crate::tokenizer) const QWEN2: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

pub(super) struct Rule {
    /// Values of `tokenizer.ggml.pre`. The first is the one written.
    pub names: &'static [&'static str],
    /// Each cuts the pieces that the one before left.
    pub patterns: &'static [&'static str],
    /// Whether a word that is in the vocabulary is taken whole, whatever the merges say.
    pub ignore_merges: bool,
    /// Whether a sequence starts with BOS when the file does not say.
    pub add_bos: bool,
}

const RULES: &[Rule] = &[
    Rule { names: &["gpt-2", "phi-2", "mpt", "olmo"], patterns: &[GPT2], ignore_merges: false, add_bos: false },
    Rule {
        names: &["smollm", "refact", "starcoder", "command-r"],
        patterns: &[DIGIT, GPT2],
        ignore_merges: false,
        add_bos: false,
    },
    Rule { names: &["llama-bpe", "llama3", "llama-v3"], patterns: &[LLAMA3], ignore_merges: true, add_bos: true },
    Rule { names: &["dbrx", "smaug-bpe"], patterns: &[LLAMA3], ignore_merges: false, add_bos: false },
    Rule { names: &["qwen2", "deepseek-r1-qwen"], patterns: &[QWEN2], ignore_merges: false, add_bos: false },
];

impl Rule {
    pub fn named(name: &str) -> Result<&'static Self> {
        RULES.iter().find(|rule| rule.names.contains(&name)).ok_or_else(|| {
            let known: Vec<_> = RULES.iter().flat_map(|rule| rule.names).copied().collect();
            Error::Unsupported(format!("pre-tokenizer {name:?}; the known ones are {}", known.join(", ")))
        })
    }

    /// The rule that cuts text as `steps` do.
    pub fn matching(steps: &[Step], ignore_merges: bool) -> Option<&'static Self> {
        let (Step::ByteLevel(ByteLevel { add_prefix_space: false, use_regex, .. }), splits) = steps.split_last()?
        else {
            return None;
        };
        let mut patterns = splits.iter().map(pattern_of).collect::<Option<Vec<_>>>()?;
        patterns.extend(use_regex.then_some(GPT2));
        RULES.iter().find(|rule| rule.patterns == patterns && rule.ignore_merges == ignore_merges)
    }
}

/// The pattern whose matches `step` makes into words of their own, if that is all it does.
fn pattern_of(step: &Step) -> Option<&str> {
    match step {
        Step::Digits(Digits { individual_digits: true, .. }) => Some(DIGIT),
        Step::Split(Split { pattern: SplitPattern::Regex(pattern), behavior, invert, .. }) => {
            // Removing all that does not match is the same, for a pattern that leaves nothing unmatched.
            let only_keeps_matches = *behavior == Removed && *invert && pattern != DIGIT;
            (*behavior == Isolated || only_keeps_matches).then_some(pattern)
        }
        _ => None,
    }
}

/// Cuts by each of `patterns`, and spells the words' bytes as GPT-2 does.
pub(in crate::tokenizer) fn pre_tokenizer(patterns: &[&str], add_prefix_space: bool) -> Result<Step> {
    let mut steps = Vec::new();
    for &pattern in patterns {
        steps.push(Split::new(SplitPattern::Regex(pattern.into()), Isolated, false).map_err(invalid)?.into());
    }
    steps.push(ByteLevel::new(add_prefix_space, false, false).into());
    Ok(Sequence::new(steps).into())
}
