//! Work that is recorded once and replayed with one call.

use std::fmt;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::driver::Opaque;
use crate::fault::FaultWord;
use crate::gpu::Device;
use crate::memory::{Allocation, ReleaseBan};
use crate::{Buffer, Error, Result, Stream};

/// Recorded launches, copies and fills, from [`Stream::capture`]. It keeps every buffer that they use alive.
pub struct Graph {
    device: &'static Device,
    executable: Box<Opaque>,
    buffers: Vec<Arc<Allocation>>,
    fault_word: Arc<FaultWord>,
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Graph({} buffers on {})", self.buffers.len(), self.device)
    }
}

/// What a stream gathers while it captures.
pub(crate) struct Capture {
    buffers: FxHashMap<usize, Arc<Allocation>>,
    /// A graph has its own word, so that a fault reaches whichever stream replays it.
    pub fault_word: FaultWord,
    _ban: ReleaseBan,
}

impl Capture {
    pub fn keep(&mut self, buffer: &Buffer) {
        self.buffers.entry(Arc::as_ptr(&buffer.0).addr()).or_insert_with(|| buffer.0.clone());
    }
}

/// Ends a capture that an error or a panic has cut short.
struct Abandon<'a>(&'a Stream);

impl Drop for Abandon<'_> {
    fn drop(&mut self) {
        if let Some(_capture) = self.0.capture.take() {
            drop(self.0.timeline.end_capture());
        }
    }
}

impl Stream {
    /// Records what `work` puts on this stream, without running it.
    ///
    /// Inside, buffers can be allocated and kernels compiled. Uploads, downloads, events, replays and
    /// synchronization give [`Error::DuringCapture`].
    pub fn capture<E: From<Error>>(&self, work: impl FnOnce() -> Result<(), E>) -> Result<Graph, E> {
        self.direct("begin another capture")?;
        // Cleared now, they need no clearing in the graph.
        self.counters()?;
        let device = self.gpu().device;
        let fault_word = device.fault_words.lend()?;
        let _ban = device.pool.ban_release();
        self.timeline.begin_capture()?;
        self.capture.replace(Some(Capture { buffers: FxHashMap::default(), fault_word, _ban }));
        let _abandon = Abandon(self);
        work()?;

        let capture = self.capture.take().expect("only this call ends its capture");
        let executable = self.timeline.end_capture()?;
        let buffers = capture.buffers.into_values().collect();
        Ok(Graph { device, executable, buffers, fault_word: Arc::new(capture.fault_word) })
    }

    /// Whether this call is inside [`capture`](Self::capture).
    pub fn is_capturing(&self) -> bool {
        self.capture.borrow().is_some()
    }

    /// Runs a graph from any stream of this device.
    ///
    /// A graph uses the [workspace](Self::scratch) of the stream that captured it. If that is another stream, order
    /// the replay against that stream's own work with events.
    pub fn replay(&self, graph: &Graph) -> Result<()> {
        self.gpu().device.check_owns("the graph", graph.device)?;
        let queue = self.direct("replay a graph")?;
        graph.buffers.iter().for_each(|buffer| buffer.note_use(&self.timeline));
        let mut replayed = self.replayed.borrow_mut();
        if !replayed.iter().any(|word| Arc::ptr_eq(word, &graph.fault_word)) {
            replayed.push(graph.fault_word.clone());
        }
        // SAFETY: the graph's buffers and fault word are now held for this stream.
        unsafe { queue.replay(&*graph.executable) }
    }
}
