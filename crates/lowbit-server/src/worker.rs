//! The loop that steps the engine.

use std::collections::HashMap;
use std::sync::mpsc::{Receiver, TryRecvError};
use std::time::Instant;

use lowbit_model::{Engine, Event, Request, RequestId, Result};
use tokio::sync::mpsc::UnboundedSender;

use crate::metrics::Metrics;

/// A sequence to run. It is cancelled when nobody listens to `events` any more.
pub struct Job {
    pub request: Request,
    pub events: UnboundedSender<Result<Event>>,
}

struct Listener {
    events: UnboundedSender<Result<Event>>,
    /// Until its first token, when it came and the length of its prompt.
    arrival: Option<(Instant, usize)>,
}

/// Runs a short request, so that a device which cannot run the model fails before anybody is told that it is ready.
pub fn warm_up(engine: &mut Engine) -> Result<()> {
    engine.add(Request::new(vec![0], 2))?;
    while !engine.is_idle() {
        engine.step()?;
    }
    Ok(())
}

/// Runs jobs until no more can come, or the device fails.
pub fn run(engine: &mut Engine, inbox: Receiver<Job>, metrics: &Metrics) -> Result<()> {
    let mut listeners = HashMap::<RequestId, Listener>::new();
    loop {
        listeners.retain(|&id, listener| {
            let has_left = listener.events.is_closed();
            if has_left && engine.cancel(id) {
                metrics.cancelled.inc();
            }
            !has_left
        });
        metrics.update(engine.stats());

        loop {
            let next =
                if engine.is_idle() { inbox.recv().or(Err(TryRecvError::Disconnected)) } else { inbox.try_recv() };
            let Job { request, events } = match next {
                Ok(job) => job,
                Err(TryRecvError::Empty) => break,
                Err(TryRecvError::Disconnected) => return Ok(()),
            };
            metrics.sequences.inc();
            let arrival = Some((Instant::now(), request.prompt.len()));
            match engine.add(request) {
                Ok(id) => drop(listeners.insert(id, Listener { events, arrival })),
                Err(error) => drop(events.send(Err(error))),
            }
        }

        let events = engine.step()?;
        metrics.update(engine.stats());
        for event in events {
            let (id, is_last) = (event.request, event.finish.is_some());
            let Some(listener) = listeners.get_mut(&id) else { continue };
            if let Some((time, prompt_len)) = listener.arrival.take() {
                metrics.first_token_seconds.observe(time.elapsed().as_secs_f64());
                metrics.prompt_tokens.inc_by(prompt_len as u64);
                metrics.cached_tokens.inc_by(event.cached_tokens as u64);
            }
            metrics.generated_tokens.inc_by(event.token.is_some().into());
            // A listener that has left is cancelled before the next step.
            let _ = listener.events.send(Ok(event));
            if is_last {
                listeners.remove(&id);
            }
        }
    }
}
