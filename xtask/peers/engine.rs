//! One side of `cargo xtask peers cpu`. Both sides compile this file, so they do the same work under the same clock.
//!
//! A side is a process of its own, started as `PROGRAM MODEL THREADS TEXT_FILE`, which answers each line of its input
//! with a line of numbers:
//!
//! | request | answer |
//! | --- | --- |
//! | `time PROMPT STEPS` | the seconds for a prompt of so many tokens, and for so many steps after it |
//! | `peak` | the most bytes that have been resident, mapped files included |
//! | `perplexity CHUNKS` | the perplexity of the text's first chunks, as `llama-perplexity` defines it |

use std::time::Instant;
use std::{env, fs, io};

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// The tokens that a side has room for, and the length of a chunk of the text.
pub const CONTEXT: usize = 512;

pub struct Arguments {
    pub model: String,
    pub threads: usize,
    pub text: String,
}

/// A model with one sequence.
pub trait Engine {
    fn clear(&mut self);

    /// Adds tokens, and gives the likeliest next one.
    fn append(&mut self, tokens: &[u32]) -> Result<u32>;

    /// Adds tokens, and shows each one's index with the logits after it.
    fn append_with(&mut self, tokens: &[u32], visit: impl FnMut(usize, &[f32])) -> Result<()>;
}

pub fn arguments() -> Result<Arguments> {
    let [_, model, threads, text] = Vec::from_iter(env::args()).try_into().map_err(|_| "expected three arguments")?;
    Ok(Arguments { model, threads: threads.parse()?, text: fs::read_to_string(text)? })
}

/// `bos` is the token that the model wants at the start of a sequence.
pub fn serve(mut engine: impl Engine, text: &[u32], bos: Option<u32>) -> Result<()> {
    let short = |len: usize| format!("the text has {} tokens, but {len} are needed", text.len());
    let first = |len: usize| text.get(..len).ok_or_else(|| short(len));
    for request in io::stdin().lines() {
        match request?.split(' ').collect::<Vec<_>>()[..] {
            ["time", prompt, steps] => {
                let prompt = prompt.parse()?;
                let (prompt, steps) = first(prompt + steps.parse::<usize>()?)?.split_at(prompt);
                engine.clear();
                println!("{} {}", seconds(&mut engine, [prompt])?, seconds(&mut engine, steps.chunks(1))?);
            }
            ["peak"] => println!("{}", peak_bytes().ok_or("/proc/self/status has no peak of memory")?),
            ["perplexity", chunks] => {
                let chunks = first(chunks.parse::<usize>()?.saturating_mul(CONTEXT))?;
                println!("{}", perplexity(&mut engine, chunks, bos)?);
            }
            ref other => return Err(format!("unknown request {other:?}").into()),
        }
    }
    Ok(())
}

/// The steps follow the text and not the engine's choices, so that both sides meet the same tokens and experts.
fn seconds<'a>(engine: &mut impl Engine, passes: impl IntoIterator<Item = &'a [u32]>) -> Result<f64> {
    let start = Instant::now();
    for tokens in passes {
        std::hint::black_box(engine.append(tokens)?);
    }
    Ok(start.elapsed().as_secs_f64())
}

fn peak_bytes() -> Option<u64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    Some(status.split_once("VmHWM:")?.1.split_whitespace().next()?.parse::<u64>().ok()? << 10)
}

fn perplexity(engine: &mut impl Engine, text: &[u32], bos: Option<u32>) -> Result<f64> {
    let (mut surprise, mut count) = (0.0, 0.0);
    for mut chunk in text.chunks(CONTEXT).map(<[u32]>::to_vec) {
        chunk[0] = bos.unwrap_or(chunk[0]);
        let (known, scored) = chunk.split_at(CONTEXT / 2);
        engine.clear();
        engine.append(known)?;
        engine.append_with(&scored[..scored.len() - 1], |index, logits| {
            let right = logits[scored[index + 1] as usize];
            surprise += logits.iter().map(|logit| f64::from(logit - right).exp()).sum::<f64>().ln();
            count += 1.0;
        })?;
    }
    Ok((surprise / count).exp())
}
