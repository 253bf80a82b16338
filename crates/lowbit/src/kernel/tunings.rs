//! The choices that `lowbit tune` timed on the user's own GPU, which take the place of the heuristics'.
//!
//! They are a text file in the kernel cache's folder, with a line `case = choice` for each. A line only ever selects
//! among an op's candidates, so one that is damaged, or was written by another release, is at worst ignored.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use lowbit_gpu::Gpu;

#[derive(Default)]
pub(crate) struct Tunings(BTreeMap<String, String>);

impl Tunings {
    pub fn path() -> Option<PathBuf> {
        Some(lowbit_gpu::cache_folder()?.join("tunings.txt"))
    }

    /// They are read once, so that a call gives the same bits for as long as the process lasts.
    pub fn of_process() -> &'static Self {
        static TUNINGS: LazyLock<Tunings> = LazyLock::new(|| Tunings::path().map(Tunings::read).unwrap_or_default());
        &TUNINGS
    }

    pub fn read(path: impl AsRef<Path>) -> Self {
        let bytes = fs::read(path).unwrap_or_default();
        let mut tunings = BTreeMap::new();
        for line in String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').to_lowercase().lines() {
            if let Some((case, choice)) = line.rsplit_once('=') {
                tunings.insert(case.trim().to_owned(), choice.trim().to_owned());
            }
        }
        Self(tunings)
    }

    /// How the name of a case begins. Saved files have this spelling.
    pub fn gpu_key(gpu: &Gpu) -> String {
        format!("{}, {}, {} units", gpu.name(), gpu.arch().name, gpu.sm_count())
    }

    /// Each case with its choice.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(case, choice)| (case.as_str(), choice.as_str()))
    }

    /// The choice for a case. Most users have none, and then no call pays for spelling out its case.
    pub fn name(&self, case: impl FnOnce() -> String) -> Option<&str> {
        if self.0.is_empty() {
            return None;
        }
        self.0.get(&case()).map(String::as_str)
    }

    /// Sets one line of the file, and keeps the others.
    #[cfg(feature = "diagnostics")]
    pub fn keep(path: &Path, case: &str, choice: &str) -> std::io::Result<()> {
        use std::io::Write;

        let mut tunings = Self::read(path);
        tunings.0.insert(case.to_owned(), choice.to_owned());
        let folder = path.parent().unwrap_or(path);
        fs::create_dir_all(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        for (case, choice) in tunings.iter() {
            writeln!(file, "{case} = {choice}")?;
        }
        file.persist(path)?;
        Ok(())
    }
}
