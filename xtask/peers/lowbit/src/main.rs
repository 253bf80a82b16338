//! lowbit's side of `cargo xtask peers cpu`, with its defaults for everything but the threads.
//!
//! Its first line tells the threads that it uses, and the bytes of weights that a step reads. Zero threads ask for its
//! default.

#[path = "../../engine.rs"]
mod engine;

use std::num::NonZeroUsize;

use engine::{Arguments, CONTEXT, Engine, Result};
use lowbit::Device;
use lowbit_model::{Checkpoint, LoadOptions, Model, Sampler, Session};

fn main() -> Result<()> {
    let Arguments { model, threads, text } = engine::arguments()?;
    let stream = NonZeroUsize::new(threads).into_iter().try_fold(Device::cpu().stream()?, |s, n| s.with_threads(n))?;
    let checkpoint = Checkpoint::open(model)?;
    let (tokenizer, bytes) = (checkpoint.tokenizer()?, checkpoint.bytes_read(1));
    let model = Model::load(&stream, &checkpoint, LoadOptions::default(), &())?;
    drop(checkpoint);
    let mut session = model.session(&stream)?;
    session.reserve(CONTEXT)?;
    println!("{} {bytes}", stream.threads());
    engine::serve(session, &tokenizer.encode(&text)?, tokenizer.bos())
}

impl Engine for Session<'_> {
    fn clear(&mut self) {
        self.clear();
    }

    fn append(&mut self, tokens: &[u32]) -> Result<u32> {
        self.append(tokens)?;
        Ok(self.sample(&mut Sampler::greedy())?)
    }

    fn append_with(&mut self, tokens: &[u32], visit: impl FnMut(usize, &[f32])) -> Result<()> {
        Ok(self.append_with(tokens, visit)?)
    }
}
