//! The pre-tokenizers of byte-level BPE, under the names that GGUF gives them.

use tokenizers::SplitDelimiterBehavior::{Isolated, Removed};
use tokenizers::pre_tokenizers::PreTokenizerWrapper as Step;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::digits::Digits;
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};

use super::patterns::*;
use crate::tokenizer::guard::invalid;
use crate::{Error, Result};

type Patterns = &'static [&'static str];

pub(super) struct Rule {
    /// Values of `tokenizer.ggml.pre`, apart by spaces. The first is the one written.
    names: &'static str,
    /// Each cuts the pieces that the one before left.
    pub patterns: Patterns,
    /// The model's own, where llama.cpp's only come close to them.
    pub original: Option<Patterns>,
    /// Whether a word that is in the vocabulary is taken whole, whatever the merges say.
    pub ignore_merges: bool,
    /// Whether a sequence starts with BOS when the file does not say.
    pub add_bos: bool,
}

const fn rule(names: &'static str, patterns: Patterns) -> Rule {
    Rule { names, patterns, original: None, ignore_merges: false, add_bos: false }
}

const RULES: &[Rule] = &[
    rule("gpt-2 phi-2 mpt olmo jais trillion granite-docling exaone4 gigachat a.x-4.0 mellum modern-bert", &[GPT2]),
    rule("jina-es jina-de jina-v2-es jina-v2-de", &[GPT2]),
    rule("smollm refact starcoder command-r codeshell exaone minerva-7b mellum2", &[DIGIT, GPT2]),
    rule("llama-bpe llama3 llama-v3 lfm2 falcon3 falcon-h1 midm-2.0 jina-v5-nano", &[LLAMA3]).whole_words().with_bos(),
    rule("dbrx smaug-bpe chatglm-bpe", &[LLAMA3]),
    rule("glm4 glm5", &[LLAMA3]).whole_words(),
    rule("qwen2 deepseek-r1-qwen stablelm2 megrez hunyuan solar-open grok-2 kormo f2llmv2 domyn-edge", &[QWEN2]),
    rule("bailingmoe bailingmoe2 llada-moe", &[QWEN2]),
    rule("qwen35", &[QWEN35]),
    rule("gpt-4o llama4 minimax-m2 kanana2 talkie", &[O200K_ASCII]).in_place_of(&[O200K]),
    rule("inkling2 granite-embed-multi-97m", &[O200K_ASCII]).whole_words(),
    rule("tekken pixtral", &[TEKKEN_ASCII]).in_place_of(&[TEKKEN]).whole_words().with_bos(),
    rule("tekken-num3", &[TEKKEN_THOUSANDS]).whole_words().with_bos(),
    rule("tiny_aya cohere2moe", &[THOUSANDS, O200K_CASELESS]),
    rule("youtu", &[YOUTU_CJK, YOUTU]).whole_words(),
    rule("deepseek-v3 hunyuan-dense hy_v4 joyai-llm", &[UP_TO_THREE_DIGITS, HAN_AND_KANA, DEEPSEEK3]),
    rule("spark2_5", &[UP_TO_THREE_DIGITS, HAN_AND_KANA, SPARK, DIGIT]),
    rule("deepseek-llm", &[LINE_END, DEEPSEEK_WORDS, DEEPSEEK_SIGNS, r"\s+\z", DEEPSEEK_CJK, NUMBER]),
    rule("deepseek-coder", &[LINE_END, r"\s?\p{L}+", r"\s?\p{P}+", DEEPSEEK_CJK, DIGIT]),
    rule("falcon", &[r"[\p{P}$+<=>^~|`]+", GPT2, THREE_DIGITS]),
    rule("default", &[r"[\p{P}$+<=>^~|]+", GPT2, NUMBER, THREE_DIGITS]),
    rule("bloom poro-chat gpt3-finnish", &[BLOOM]),
    rule("viking", &[BLOOM, DIGIT]),
    rule("chameleon", &["<sentinel:[0-9]+>", "IMGIMG[A-I]{1,4}Z", r"[\t\n]|    |  ", DIGIT, r"[\p{P}[:punct:]]", GPT2])
        .with_bos(),
    rule("superbpe", &[NUMBER, ASCII_THOUSANDS]),
    rule("laguna", &[NEWLINES, QWEN2]),
    rule("minicpm5", &[UP_TO_THREE_DIGITS, MINICPM5]).whole_words(),
    rule("seed-coder", &[SEED_CODER]),
    rule("exaone-moe", &[EXAONE_MOE]),
    rule("jais-2", &[JAIS2]),
    rule("k2-horizon", &[K2_HORIZON]),
    rule("ufakzeka", &[UFAKZEKA]),
    rule("zonos3", &[ZONOS3]),
];

impl Rule {
    const fn whole_words(self) -> Self {
        Self { ignore_merges: true, ..self }
    }

    const fn with_bos(self) -> Self {
        Self { add_bos: true, ..self }
    }

    const fn in_place_of(self, original: Patterns) -> Self {
        Self { original: Some(original), ..self }
    }

    pub fn name(&self) -> &'static str {
        self.names.split_once(' ').map_or(self.names, |(first, _)| first)
    }

    pub fn all_names() -> impl Iterator<Item = &'static str> {
        RULES.iter().flat_map(|rule| rule.names.split(' '))
    }

    pub fn named(name: &str) -> Result<&'static Self> {
        RULES.iter().find(|rule| rule.names.split(' ').any(|known| known == name)).ok_or_else(|| {
            let known = Vec::from_iter(Self::all_names());
            Error::Unsupported(format!("pre-tokenizer {name:?}; the known ones are {}", known.join(", ")))
        })
    }

    /// The rule that stands for `steps`. If there is a choice, it is one that has the same `ignore_merges`.
    pub fn matching(steps: &[Step], ignore_merges: bool) -> Option<&'static Self> {
        let patterns = patterns_of(steps)?;
        let rules = RULES.iter().filter(|rule| rule.original.unwrap_or(rule.patterns) == patterns);
        rules.min_by_key(|rule| rule.ignore_merges != ignore_merges)
    }
}

/// The patterns by which the steps of a byte-level pre-tokenizer cut, if that is all they do.
pub(in crate::tokenizer) fn patterns_of(steps: &[Step]) -> Option<Vec<&str>> {
    let (Step::ByteLevel(ByteLevel { add_prefix_space: false, use_regex, .. }), splits) = steps.split_last()? else {
        return None;
    };
    let mut patterns = splits.iter().map(pattern_of).collect::<Option<Vec<_>>>()?;
    patterns.extend(use_regex.then_some(GPT2));
    Some(patterns)
}

/// The pattern whose matches `step` makes into words of their own, if that is all it does.
fn pattern_of(step: &Step) -> Option<&str> {
    /// For these, removing all that does not match is the same, as they leave nothing unmatched.
    const COMPLETE: Patterns = &[GPT2, LLAMA3, QWEN2, QWEN35, O200K, TEKKEN];
    match step {
        Step::Digits(Digits { individual_digits: true, .. }) => Some(DIGIT),
        Step::Split(Split { pattern: SplitPattern::Regex(pattern), behavior, invert, .. }) => {
            let only_keeps_matches = *behavior == Removed && *invert && COMPLETE.contains(&pattern.as_str());
            (*behavior == Isolated || only_keeps_matches).then_some(pattern)
        }
        _ => None,
    }
}

/// Makes each match of `pattern` a word of its own.
pub(super) fn split(pattern: &str) -> Result<Step> {
    Ok(Split::new(SplitPattern::Regex(pattern.into()), Isolated, false).map_err(invalid)?.into())
}

/// Cuts by each of `patterns`, and spells the words' bytes as GPT-2 does.
pub(in crate::tokenizer) fn pre_tokenizer(patterns: &[&str], add_prefix_space: bool) -> Result<Step> {
    let mut steps = patterns.iter().copied().map(split).collect::<Result<Vec<_>>>()?;
    steps.push(ByteLevel::new(add_prefix_space, false, false).into());
    Ok(Sequence::new(steps).into())
}
