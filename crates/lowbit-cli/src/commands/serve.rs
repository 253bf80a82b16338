use std::io::{self, Write};
use std::net::TcpListener;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::builder::NonEmptyStringValueParser;
use lowbit_model::{Engine, EngineOptions};
use lowbit_server::{Access, Server};

use crate::args::{DEFAULT_MODEL, LoadArgs, StreamArgs, open_model};

/// Serve a model to many clients at once, with OpenAI's API
#[derive(clap::Args)]
pub struct Args {
    /// A GGUF file, a Hugging Face folder or a hub name
    #[arg(default_value = DEFAULT_MODEL)]
    model: PathBuf,
    /// The address to listen on; any but loopback needs --api-key or --no-api-key
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port to listen on; 0 takes a free one
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// What a client must give as its bearer token
    #[arg(long, value_name = "KEY", env = "LOWBIT_API_KEY", hide_env_values = true)]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    api_key: Option<String>,
    /// Let everyone who can reach the address use the server
    #[arg(long, conflicts_with = "api_key")]
    no_api_key: bool,
    /// Let the web pages of this origin, such as https://example.com, use the server; may be repeated
    #[arg(long, value_name = "ORIGIN")]
    allow_origin: Vec<String>,
    /// The most tokens in a prompt and its reply [default: the model's context, if the KV cache holds it]
    #[arg(long, value_name = "N")]
    ctx: Option<usize>,
    /// The most sequences that run at once [default: 128 on a GPU, 16 on the CPU]
    #[arg(long, value_name = "N")]
    parallel: Option<usize>,
    /// The most sequences that wait for their turn
    #[arg(long, value_name = "N", default_value_t = 1024)]
    queue: usize,
    /// The tokens that the KV cache holds [default: what --ctx and --parallel can use, if free memory allows]
    #[arg(long, value_name = "N")]
    cache_tokens: Option<usize>,
    #[command(flatten)]
    load: LoadArgs,
    #[command(flatten)]
    device: StreamArgs,
}

impl Args {
    fn engine_options(&self) -> EngineOptions {
        let mut options = EngineOptions::default();
        if let Some(tokens) = self.ctx {
            options = options.context(tokens);
        }
        if let Some(sequences) = self.parallel {
            options = options.parallel(sequences);
        }
        if let Some(tokens) = self.cache_tokens {
            options = options.cache_tokens(tokens);
        }
        options
    }
}

pub fn run(args: Args) -> Result<()> {
    // An address that cannot be used is refused before the weights are loaded.
    let listener = TcpListener::bind((args.host.trim_matches(['[', ']']), args.port))
        .with_context(|| format!("cannot listen on {} at port {}", args.host, args.port))?;
    let address = listener.local_addr()?;
    let is_loopback = address.ip().to_canonical().is_loopback();
    ensure!(
        is_loopback || args.api_key.is_some() || args.no_api_key,
        "other machines can reach {address}, so give --api-key KEY, or --no-api-key to let them all in"
    );
    let is_sendable = |key: &String| key.bytes().all(|byte| byte.is_ascii_graphic());
    ensure!(args.api_key.iter().all(is_sendable), "an API key is printable ASCII without spaces");

    for origin in args.allow_origin.iter().filter(|origin| *origin != "*") {
        ensure!(origin.contains("://"), "--allow-origin {origin}: an origin has a scheme, as in http://{origin}");
    }

    let stream = args.device.open()?;
    let checkpoint = open_model(&args.model)?;
    let options = args.engine_options();
    options.check(checkpoint.config())?;
    // A path would tell every client about this machine.
    let name = args.model.file_name().filter(|_| args.model.exists()).unwrap_or(args.model.as_os_str());
    let server = Server {
        name: name.to_string_lossy().into_owned(),
        tokenizer: checkpoint.tokenizer()?,
        vocab: checkpoint.config().vocab,
        recommended: checkpoint.recommended()?,
        access: Access { is_loopback, api_key: args.api_key, origins: args.allow_origin },
        queue: args.queue,
    };

    let context = args.ctx.unwrap_or(checkpoint.config().context);
    let model = args
        .load
        .load_for(&stream, checkpoint, context, |model, stream| Engine::new(model, stream, options)?.precompile())?;
    let mut engine = Engine::new(&model, &stream, options)?;
    engine.precompile()?;
    let (device, parallel, context) = (stream.device(), engine.parallel(), engine.context());
    let cache = engine.stats().cache_capacity;
    let banner = format!(
        "{device}: up to {parallel} sequences of {context} tokens, in a KV cache of {cache} tokens\n\
         serving {} at http://{address}/v1",
        server.name
    );
    Ok(server.run(engine, listener, move || drop(writeln!(io::stderr(), "{banner}")))?)
}
