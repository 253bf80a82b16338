//! OpenAI's HTTP API over an [`Engine`]. It is what `lowbit serve` runs, and `docs/server.md` describes it.
//!
//! The caller's thread steps the engine. Another runs the connections, and hands the engine [jobs](worker::Job).

mod access;
mod chat;
mod choices;
mod completions;
mod error;
mod fields;
mod grammar;
mod messages;
mod metrics;
mod response;
mod settings;
mod tools;
mod worker;

use std::net::TcpListener;
use std::sync::{Arc, mpsc};
use std::time::{Duration, SystemTime};
use std::{io, thread};

use axum::extract::{DefaultBodyLimit, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use axum::{Json, Router, middleware};
use lowbit_model::{Engine, Recommended, Syntax, Tokenizer};
use serde_json::{Value, json};
use tokio::sync::{RwLock, Semaphore, oneshot};

pub use self::access::Access;
use self::error::ApiError;
use self::grammar::Grammars;
use self::metrics::Metrics;
use self::worker::Job;

/// The most bytes in a request.
const MAX_BODY: usize = 4 << 20;
/// The threads that render templates, tokenize, compile grammars and write long responses.
const HELPER_THREADS: usize = 8;
/// How long a server that is stopping waits for its last replies to be read.
const GRACE: Duration = Duration::from_secs(2);

/// Why a server has stopped, or could not start.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The system refused a socket, a thread or a signal's handler.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The device has failed.
    #[error(transparent)]
    Engine(#[from] lowbit_model::Error),
}

/// What a server needs beside its engine.
pub struct Server {
    /// What it calls its model.
    pub name: String,
    /// The model's.
    pub tokenizer: Tokenizer,
    /// The rows of the model's embedding.
    pub vocab: usize,
    /// The sampling of a request that states none.
    pub recommended: Recommended,
    /// Who may use it.
    pub access: Access,
    /// The most sequences that may wait for their turn.
    pub queue: usize,
}

/// What all requests share.
struct Shared {
    server: Server,
    syntax: Syntax,
    grammars: Grammars,
    /// The engine's.
    context: usize,
    jobs: mpsc::Sender<Job>,
    /// A permit for each sequence that may run or wait.
    places: Arc<Semaphore>,
    capacity: usize,
    /// It is read-locked while a request has work to do.
    work: Arc<RwLock<()>>,
    metrics: Arc<Metrics>,
    started: u64,
}

type Ready<'a> = Box<dyn FnOnce() + Send + 'a>;

impl Server {
    /// Serves until SIGTERM or Ctrl-C, and then until the requests under way have ended. A second signal ends those
    /// too. `ready` is called once signals are heard.
    pub fn run(self, engine: Engine, listener: TcpListener, ready: impl FnOnce() + Send) -> Result<(), Error> {
        self.serve(engine, listener, Box::new(ready))
    }

    /// Not generic, so that the HTTP stack is compiled in this crate and with its optimisation, and not in the caller's.
    fn serve(self, mut engine: Engine, listener: TcpListener, ready: Ready) -> Result<(), Error> {
        worker::warm_up(&mut engine)?;
        let (jobs, inbox) = mpsc::channel();
        let metrics = Arc::new(Metrics::new());
        let capacity = engine.parallel().saturating_add(self.queue).min(u32::MAX as usize);
        let shared = Shared {
            syntax: Syntax::of(&self.tokenizer),
            server: self,
            grammars: Grammars::default(),
            context: engine.context(),
            jobs,
            places: Arc::new(Semaphore::new(capacity)),
            capacity,
            work: Arc::default(),
            metrics: metrics.clone(),
            started: unix_time(),
        };
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .max_blocking_threads(HELPER_THREADS)
            .thread_stack_size(grammar::STACK_BYTES)
            .build()?;
        let (engine_alive, engine_ended) = oneshot::channel::<()>();
        thread::scope(|scope| {
            let http = scope.spawn(move || runtime.block_on(listen(shared.into(), listener, engine_ended, ready)));
            let worked = worker::run(&mut engine, inbox, &metrics);
            drop(engine_alive);
            http.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
            Ok(worked?)
        })
    }
}

async fn listen(
    shared: Arc<Shared>,
    listener: TcpListener,
    engine_ended: oneshot::Receiver<()>,
    ready: Ready<'_>,
) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    // A token should not wait for the next to fill its packet.
    let listener = tokio::net::TcpListener::from_std(listener)?.tap_io(|socket| drop(socket.set_nodelay(true)));
    let mut signals = Signals::new()?;
    ready();

    let (stop, stopped) = oneshot::channel();
    let serving = axum::serve(listener, routes(shared.clone())).with_graceful_shutdown(async { drop(stopped.await) });
    let stopping = async {
        tokio::select! { () = signals.next() => {}, _ = engine_ended => {} }
        let _ = stop.send(());
        // A client that never finishes its request, or never reads its reply, must not keep the server alive.
        let drained = async {
            drop(shared.work.write().await);
            tokio::time::sleep(GRACE).await;
        };
        tokio::select! { () = signals.next() => {}, () = drained => {} }
    };
    tokio::select! { served = serving => served, () = stopping => Ok(()) }
}

fn routes(shared: Arc<Shared>) -> Router {
    Router::new()
        .route("/v1/chat/completions", post(chat::complete))
        .route("/v1/completions", post(completions::complete))
        .route("/v1/models", get(|shared| async { Json(json!({ "object": "list", "data": [model(shared)] })) }))
        .route("/v1/models/{*name}", get(|shared| async { Json(model(shared)) }))
        .route("/health", get(|| async { Json(json!({ "status": "ok" })) }))
        .route("/metrics", get(|State(shared): State<Arc<Shared>>| async move { shared.metrics.report() }))
        .fallback(|| async { ApiError::new(StatusCode::NOT_FOUND, "there is no such path; the API is under /v1") })
        .method_not_allowed_fallback(|| async { ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "wrong method") })
        .layer(DefaultBodyLimit::max(MAX_BODY))
        .layer(middleware::from_fn_with_state(shared.clone(), access::guard))
        .with_state(shared)
}

fn model(State(shared): State<Arc<Shared>>) -> Value {
    json!({
        "id": shared.server.name, "object": "model", "created": shared.started, "owned_by": "lowbit",
        "max_model_len": shared.context,
    })
}

/// Runs `work` where it holds up no other connection.
async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> error::Result<T> + Send + 'static) -> error::Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(ApiError::internal)?
}

fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}

/// SIGTERM and Ctrl-C.
struct Signals(#[cfg(unix)] [tokio::signal::unix::Signal; 2]);

impl Signals {
    #[cfg(unix)]
    fn new() -> io::Result<Self> {
        use tokio::signal::unix::{SignalKind, signal};
        Ok(Self([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    #[cfg(unix)]
    async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
    }

    #[cfg(not(unix))]
    fn new() -> io::Result<Self> {
        Ok(Self())
    }

    #[cfg(not(unix))]
    async fn next(&mut self) {
        drop(tokio::signal::ctrl_c().await);
    }
}
