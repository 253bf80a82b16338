//! One file for each command: its `Args`, whose comments are its help, and its `run`.

mod bench;
mod bench_model;
mod bench_report;
mod check;
mod dequantize;
mod devices;
mod imatrix;
mod inspect;
mod perplexity;
mod quantize;
mod run;
mod serve;
mod tune;
mod warm;

#[derive(clap::Subcommand)]
pub enum Command {
    Run(run::Args),
    Serve(serve::Args),
    Perplexity(perplexity::Args),
    Quantize(quantize::Args),
    Imatrix(imatrix::Args),
    Dequantize(dequantize::Args),
    Inspect(inspect::Args),
    Bench(bench::Args),
    Tune(tune::Args),
    Warm(warm::Args),
    Check(check::Args),
    Devices(devices::Args),
}

impl Command {
    pub fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Run(args) => run::run(args),
            Self::Serve(args) => serve::run(args),
            Self::Perplexity(args) => perplexity::run(args),
            Self::Quantize(args) => quantize::run(args),
            Self::Imatrix(args) => imatrix::run(args),
            Self::Dequantize(args) => dequantize::run(args),
            Self::Inspect(args) => inspect::run(args),
            Self::Bench(args) => bench::run(args),
            Self::Tune(args) => tune::run(args),
            Self::Warm(args) => warm::run(args),
            Self::Check(args) => check::run(args),
            Self::Devices(args) => devices::run(args),
        }
    }
}
