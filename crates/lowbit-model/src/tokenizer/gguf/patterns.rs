//! The regular expressions by which byte-level BPE tokenizers cut text into words.
//!
//! A folder's tokenizer is known by its pattern, so those of the common ones are spelled as in their `tokenizer.json`.

/// English contractions, which several patterns start with.
macro_rules! contractions {
    () => {
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
    };
}

/// Line ends and other white space, which several patterns end with.
macro_rules! spaces {
    () => {
        r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    };
}

/// Llama 3's pattern, with another for numbers.
macro_rules! words_and {
    ($numbers:literal) => {
        concat!(contractions!(), r"|[^\r\n\p{L}\p{N}]?\p{L}+|", $numbers, r"| ?[^\s\p{L}\p{N}]+[\r\n]*", spaces!())
    };
}

/// Words that end where lower case gives way to upper case, each with an `$ending`, and then the `$rest`.
macro_rules! cased_words {
    (unicode, $ending:expr, $rest:expr) => {
        cased_words!(r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", $ending, $rest)
    };
    // llama.cpp knows the case of ASCII letters only, and takes any other letter for both cases.
    (ascii, $ending:expr, $rest:expr) => {
        cased_words!(r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]", $ending, $rest)
    };
    // In a few patterns it does that with every letter.
    (caseless, $ending:expr, $rest:expr) => {
        concat!(r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+", $ending, "|", $rest, spaces!())
    };
    ($upper:literal, $lower:literal, $ending:expr, $rest:expr) => {
        concat!(
            concat!(r"[^\r\n\p{L}\p{N}]?", $upper, "*", $lower, "+", $ending, "|"),
            concat!(r"[^\r\n\p{L}\p{N}]?", $upper, "+", $lower, "*", $ending, "|"),
            $rest,
            spaces!()
        )
    };
}

macro_rules! o200k {
    ($case:tt, $numbers:literal) => {
        cased_words!($case, concat!(contractions!(), "?"), concat!($numbers, r"| ?[^\s\p{L}\p{N}]+[\r\n/]*"))
    };
}

macro_rules! tekken {
    ($case:tt, $numbers:literal) => {
        cased_words!($case, "", concat!($numbers, r"| ?[^\s\p{L}\p{N}]+[\r\n/]*"))
    };
}

/// DeepSeek V3's words, and then the `$rest`.
macro_rules! signed_words {
    ($rest:expr) => {
        concat!(
            r##"[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|"##,
            "[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+",
            $rest
        )
    };
}

pub const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
pub const LLAMA3: &str = words_and!(r"\p{N}{1,3}");
pub const QWEN2: &str = words_and!(r"\p{N}");
pub const MINICPM5: &str = words_and!(r"\p{N}+");
pub const QWEN35: &str =
    concat!(contractions!(), r"|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", spaces!());
pub const SEED_CODER: &str =
    concat!(contractions!(), r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}\r\n]+", spaces!());
pub const UFAKZEKA: &str = concat!(r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*", spaces!());
pub const K2_HORIZON: &str = concat!(
    contractions!(),
    r"|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}\x{200C}\x{200D}]+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*",
    spaces!()
);
pub const EXAONE_MOE: &str = concat!(
    contractions!(),
    r"|[^\r\n\p{L}\p{N}]?\p{L}(?:[\p{L}\p{M}]| \p{L})*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]?",
    spaces!()
);
pub const JAIS2: &str = concat!(
    contractions!(),
    r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+",
    r"|(?:\s{512}|\s{256}|\s{128}|\s{64}|\s{32}|\s{16}|\s{8}|\s{4}|\s{1,2})(?!\S)|\s"
);
pub const DEEPSEEK3: &str = signed_words!("[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+");
pub const SPARK: &str = signed_words!(r"|[\r\n]|\s+(?!\S)|\s+");
pub const BLOOM: &str = " ?[^(\\s|.,!?…。，、।۔،)]+";
pub const ZONOS3: &str = r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)";

pub const O200K: &str = o200k!(unicode, r"\p{N}{1,3}");
pub const O200K_ASCII: &str = o200k!(ascii, r"\p{N}{1,3}");
pub const O200K_CASELESS: &str = o200k!(caseless, r"\p{N}{1,3}");
pub const YOUTU: &str = o200k!(caseless, r"\p{N}");
pub const TEKKEN: &str = tekken!(unicode, r"\p{N}");
pub const TEKKEN_ASCII: &str = tekken!(ascii, r"\p{N}");
pub const TEKKEN_THOUSANDS: &str = tekken!(ascii, r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}");

// The rest are steps that come before or after one of those.
pub const DIGIT: &str = r"\p{N}";
pub const NUMBER: &str = r"\p{N}+";
pub const UP_TO_THREE_DIGITS: &str = r"\p{N}{1,3}";
pub const THREE_DIGITS: &str = "[0-9][0-9][0-9]";
/// Groups of three digits, counted from the right. llama.cpp leaves the first with the text before it.
pub const THOUSANDS: &str = r"\P{N}*+\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\P{N}+";
/// The same within a number, where only ASCII digits count.
pub const ASCII_THOUSANDS: &str = r"\p{N}(?:(?!(?:[0-9]{3})+(?![0-9]))\p{N})*";
pub const LINE_END: &str = "[\r\n]";
pub const NEWLINES: &str = r"\n+";
pub const HAN_AND_KANA: &str = "[\u{4e00}-\u{9fa5}\u{3040}-\u{309f}\u{30a0}-\u{30ff}]+";
pub const DEEPSEEK_CJK: &str = "[\u{800}-\u{9fa5}\u{ac00}-\u{d7ff}&&\\S]+";
pub const DEEPSEEK_SIGNS: &str = "\\s?[!-/:-~\u{ff01}-\u{ff0f}\u{ff1a}-\u{ff5e}\u{2018}-\u{201f}\u{3001}-\u{3002}]+";
pub const YOUTU_CJK: &str = concat!(
    "[\u{ac00}-\u{d7a3}\u{3131}-\u{318e}]+|[！…“”‘’—：；，\u{3001}-\u{303f}\u{fe30}-\u{fe4f}]+|[\u{3105}-\u{312f}]+|",
    "[\u{4e00}-\u{9fa5}\u{3040}-\u{309f}\u{30a0}-\u{30ff}]+"
);
/// Words of the letters that had a case in the version of Unicode that DeepSeek LLM was made with.
pub const DEEPSEEK_WORDS: &str = concat!(
    r"\s?[",
    "A-Za-z\u{b5}\u{c0}-\u{d6}\u{d8}-\u{f6}\u{f8}-\u{1ba}\u{1bc}-\u{1bf}\u{1c4}-\u{293}\u{295}-\u{2af}",
    "\u{370}-\u{373}\u{376}\u{377}\u{37b}-\u{37d}\u{37f}\u{386}\u{388}-\u{38a}\u{38c}\u{38e}-\u{3a1}\u{3a3}-\u{3f5}",
    "\u{3f7}-\u{481}\u{48a}-\u{52f}\u{531}-\u{556}\u{10a0}-\u{10c5}\u{13a0}-\u{13f5}\u{13f8}-\u{13fd}",
    "\u{1c90}-\u{1cba}\u{1cbd}-\u{1cbf}\u{1d00}-\u{1d2b}\u{1d6b}-\u{1d77}\u{1d79}-\u{1d9a}\u{1e00}-\u{1f15}",
    "\u{1f18}-\u{1f1d}\u{1f20}-\u{1f45}\u{1f48}-\u{1f4d}\u{1f50}-\u{1f57}\u{1f59}\u{1f5b}\u{1f5d}\u{1f5f}-\u{1f7d}",
    "\u{1f80}-\u{1fb4}\u{1fb6}-\u{1fbc}\u{1fbe}\u{1fc2}-\u{1fc4}\u{1fc6}-\u{1fcc}\u{1fd0}-\u{1fd3}\u{1fd6}-\u{1fdb}",
    "\u{1fe0}-\u{1fec}\u{1ff2}-\u{1ff4}\u{1ff6}-\u{1ffc}\u{2102}\u{2107}\u{210a}-\u{2113}\u{2115}\u{2119}-\u{211d}",
    "\u{2124}\u{2126}\u{2128}\u{212a}-\u{212d}\u{212f}-\u{2134}\u{2139}\u{213c}-\u{213f}\u{2145}-\u{2149}\u{214e}",
    "\u{2183}\u{2184}\u{2c00}-\u{2c7b}\u{2c7e}-\u{2ce4}\u{2ceb}-\u{2cee}\u{2cf2}\u{2cf3}\u{a640}-\u{a66d}",
    "\u{a680}-\u{a69b}\u{a722}-\u{a76f}\u{a771}-\u{a787}\u{a78b}-\u{a78e}\u{ab70}-\u{abbf}\u{fb00}-\u{fb06}",
    "\u{fb13}-\u{fb17}\u{ff21}-\u{ff3a}\u{ff41}-\u{ff5a}\u{10400}-\u{1044f}\u{104b0}-\u{104d3}\u{104d8}-\u{104fb}",
    "\u{10c80}-\u{10cb2}\u{10cc0}-\u{10cf2}\u{118a0}-\u{118df}\u{1e900}-\u{1e943}",
    "]+"
);
