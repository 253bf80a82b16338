//! One file for each command: its `Args`, whose comments are its help, and its `run`.

mod dequantize;
mod inspect;
mod quantize;

#[derive(clap::Subcommand)]
pub enum Command {
    Quantize(quantize::Args),
    Dequantize(dequantize::Args),
    Inspect(inspect::Args),
}

impl Command {
    pub fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Quantize(args) => quantize::run(args),
            Self::Dequantize(args) => dequantize::run(args),
            Self::Inspect(args) => inspect::run(args),
        }
    }
}
