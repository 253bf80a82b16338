//! The rules that cut text into words before byte-level BPE, under the names that GGUF gives them.

use tokenizers::SplitDelimiterBehavior::Isolated;
use tokenizers::pre_tokenizers::PreTokenizerWrapper as Step;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::digits::Digits;
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};

use super::bpe::{Alphabet, Pipeline};
use crate::{Error, Result};

const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const DIGIT: &str = r"\p{N}";
const LLAMA3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN2: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

pub(super) struct Rule {
    /// Values of `tokenizer.ggml.pre`. The first is the one written.
    names: &'static [&'static str],
    /// Each cuts the pieces that the one before left.
    patterns: &'static [&'static str],
    /// Whether a word that is in the vocabulary is taken whole, whatever the merges say.
    whole_words: bool,
    /// Whether a sequence starts with BOS when the file does not say.
    pub add_bos: bool,
}

const RULES: &[Rule] = &[
    Rule { names: &["gpt-2"], patterns: &[GPT2], whole_words: false, add_bos: false },
    Rule { names: &["smollm", "refact", "starcoder"], patterns: &[DIGIT, GPT2], whole_words: false, add_bos: false },
    Rule { names: &["llama-bpe", "llama3", "llama-v3"], patterns: &[LLAMA3], whole_words: true, add_bos: true },
    Rule { names: &["dbrx", "smaug-bpe"], patterns: &[LLAMA3], whole_words: false, add_bos: false },
    Rule { names: &["qwen2", "deepseek-r1-qwen"], patterns: &[QWEN2], whole_words: false, add_bos: false },
];

impl Rule {
    pub fn named(name: &str) -> Result<&'static Self> {
        RULES.iter().find(|rule| rule.names.contains(&name)).ok_or_else(|| {
            let known: Vec<_> = RULES.iter().flat_map(|rule| rule.names).copied().collect();
            Error::Unsupported(format!("pre-tokenizer {name:?}; the known ones are {}", known.join(", ")))
        })
    }

    pub fn pipeline(&self) -> Result<Pipeline> {
        let mut steps = Vec::new();
        for &pattern in self.patterns {
            let split = Split::new(SplitPattern::Regex(pattern.into()), Isolated, false);
            steps.push(split.map_err(super::bpe::failed)?.into());
        }
        steps.push(ByteLevel::new(false, false, false).into());
        let splitter = Some(Sequence::new(steps).into());
        Ok(Pipeline { normalizer: None, splitter, whole_words: self.whole_words, alphabet: Alphabet::Bytes })
    }
}

/// The GGUF name of the rule that cuts text as `pipeline` does.
pub(super) fn name_of(pipeline: &Pipeline) -> Option<&'static str> {
    let mut patterns = Vec::new();
    for step in pipeline.steps() {
        match step {
            Step::Digits(Digits { individual_digits: true, .. }) => patterns.push(DIGIT),
            Step::ByteLevel(step) if !step.add_prefix_space => patterns.extend(step.use_regex.then_some(GPT2)),
            Step::Split(Split { pattern: SplitPattern::Regex(pattern), behavior: Isolated, invert: false, .. }) => {
                patterns.push(pattern)
            }
            _ => return None,
        }
    }
    let rule = RULES.iter().find(|rule| rule.patterns == patterns && rule.whole_words == pipeline.whole_words)?;
    Some(rule.names[0])
}
