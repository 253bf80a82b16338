//! One file into a blob. It gets the blob's name only when its size and hash are the announced ones.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::Path;

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use super::client::{Client, Failure, FileInfo, header};
use super::name::is_hash;
use crate::{Error, Progress, Unit};

const BUFFER_BYTES: usize = 256 << 10;

pub(super) struct Download<'a> {
    pub client: &'a Client<'a>,
    /// The file's path on the server.
    pub path: &'a str,
    /// Its name in the repository.
    pub file: &'a str,
    pub info: &'a FileInfo,
    pub progress: &'a dyn Progress,
}

impl Download<'_> {
    /// Fills `blob`, going on from where an earlier run stopped.
    pub fn save_as(&self, blob: &Path) -> Result<(), Failure> {
        if blob.exists() && self.fault_in(blob)?.is_none() {
            return Ok(());
        }
        let partial = blob.with_added_extension("incomplete");
        let mut resumed = partial.exists();
        loop {
            let mut most = 0;
            self.client.with_retries(|progressed| {
                let outcome = self.append_to(&partial);
                self.progress.end();
                let have = fs::metadata(&partial).map_or(0, |file| file.len());
                *progressed = have > most;
                most = most.max(have);
                outcome
            })?;
            let Some(fault) = self.fault_in(&partial)? else {
                return fs::rename(&partial, blob).map_err(on_disk(blob));
            };
            fs::remove_file(&partial).map_err(on_disk(&partial))?;
            // If the start was left by an earlier run, the damage may be there.
            if !std::mem::take(&mut resumed) {
                return Err(Failure::Permanent(format!("{} arrived damaged, and is not kept: {fault}", self.file)));
            }
        }
    }

    /// Adds to `partial` what it lacks.
    fn append_to(&self, partial: &Path) -> Result<(), Failure> {
        let mut out = File::options().create(true).append(true).open(partial).map_err(on_disk(partial))?;
        let mut have = out.metadata().map_err(on_disk(partial))?.len();
        if self.info.size.is_some_and(|size| have >= size) {
            return Ok(());
        }
        let response = self.client.get(self.path, have)?;
        if response.status() != 200 {
            let range = header(&response, "content-range");
            if response.status() != 206 || range.is_some_and(|range| !range.starts_with(&format!("bytes {have}-"))) {
                out.set_len(0).map_err(on_disk(partial))?;
                return Err(Failure::Transient(format!("{} could not be resumed", self.file), None));
            }
        } else {
            out.set_len(0).map_err(on_disk(partial))?;
            have = 0;
        }

        let total = self.info.size.or(response.body().content_length().map(|rest| have + rest));
        self.progress.begin(&format!("downloading {}", self.file), total.unwrap_or(0), Unit::Bytes);
        self.progress.advance(have);
        // One byte too many shows that this is not the file.
        let wanted = total.map_or(u64::MAX, |total| (total - have).saturating_add(1));
        let mut body = response.into_body().into_reader().take(wanted);
        let mut buffer = vec![0; BUFFER_BYTES];
        let broken = |cause: io::Error| Failure::Transient(format!("{} broke off ({cause})", self.file), None);
        while let count @ 1.. = body.read(&mut buffer).map_err(broken)? {
            out.write_all(&buffer[..count]).map_err(on_disk(partial))?;
            self.progress.advance(count as u64);
        }
        out.sync_all().map_err(on_disk(partial))
    }

    /// How the file at `path` differs from the announced one, if it does.
    fn fault_in(&self, path: &Path) -> Result<Option<String>, Failure> {
        let FileInfo { etag, size: announced, .. } = self.info;
        let size = fs::metadata(path).map_err(on_disk(path))?.len();
        if let Some(announced) = announced.filter(|&announced| announced != size) {
            return Ok(Some(format!("its size is not the announced {announced} bytes")));
        }
        // The hub's tag is the SHA-256 of a large file, and Git's id for a small one.
        let mut hash;
        if is_hash(etag, 64) {
            hash = Context::new(&SHA256);
        } else if is_hash(etag, 40) {
            hash = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
            hash.update(format!("blob {size}\0").as_bytes());
        } else {
            return Ok(None);
        }
        let mut file = BufReader::with_capacity(BUFFER_BYTES, File::open(path).map_err(on_disk(path))?);
        while let bytes @ [_, ..] = file.fill_buf().map_err(on_disk(path))? {
            hash.update(bytes);
            let count = bytes.len();
            file.consume(count);
        }
        let found: String = hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        Ok((!found.eq_ignore_ascii_case(etag)).then(|| format!("its hash is {found}, and not the announced {etag}")))
    }
}

fn on_disk(path: &Path) -> impl Fn(io::Error) -> Failure {
    move |cause| Failure::Local(Error::file(path, cause))
}
