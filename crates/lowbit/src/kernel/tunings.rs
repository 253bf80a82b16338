//! Tilings that were timed on the user's own card, which take the place of the chosen ones.
//!
//! They are a text file in the kernel cache's folder, with a line `case = tiling` for each. A line only ever selects
//! among a problem's candidates, so one that is damaged, or was written by another release, is at worst ignored.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{LazyLock, OnceLock};

use lowbit_gpu::{Gpu, Param};

use crate::Format;
use crate::ops::linear::gpu::{Operand, Problem, Tiling};
use crate::weight::gpu::Packed;

#[derive(Default)]
pub(crate) struct Tunings(BTreeMap<String, Entry>);

struct Entry {
    name: String,
    tiling: OnceLock<Option<Tiling>>,
}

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
        let mut tunings = Self::default();
        for line in String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').to_lowercase().lines() {
            if let Some((case, name)) = line.rsplit_once('=') {
                tunings.set(case.trim(), name.trim());
            }
        }
        tunings
    }

    fn set(&mut self, case: &str, name: &str) {
        self.0.insert(case.to_owned(), Entry { name: name.to_owned(), tiling: OnceLock::new() });
    }

    /// The most tokens that share a tuning with `m`.
    pub fn tokens(m: usize) -> usize {
        if m == 1 { 1 } else { m.next_power_of_two().clamp(8, 4096) }
    }

    /// Names all that the candidates and their times depend on.
    pub fn case(gpu: &Gpu, format: Format, operand: Operand, [m, n, k]: [usize; 3]) -> String {
        format!("{}: {format} {} {}x{n}x{k}", Self::card(gpu), Param::from(operand), Self::tokens(m)).to_lowercase()
    }

    pub fn card(gpu: &Gpu) -> String {
        format!("{}, {}, {} units", gpu.name(), gpu.arch().name, gpu.units())
    }

    /// What is kept for a case of another op.
    pub fn name(&self, case: impl FnOnce() -> String) -> Option<&str> {
        (!self.0.is_empty()).then(|| self.0.get(&case()))?.map(|entry| entry.name.as_str())
    }

    pub fn find(&self, gpu: &Gpu, weight: &Packed, problem: &Problem) -> Option<Tiling> {
        let case = || Self::case(gpu, weight.layout.format, problem.operand, [problem.m, weight.rows, weight.columns]);
        let entry = (!self.0.is_empty()).then(|| self.0.get(&case()))??;
        let widest = Problem { m: Self::tokens(problem.m), ..*problem };
        let named = || widest.candidates().into_iter().find(|tiling| tiling.to_string() == entry.name);
        *entry.tiling.get_or_init(named)
    }

    /// Sets one line of the file, and keeps the others.
    #[cfg(feature = "diagnostics")]
    pub fn keep(path: &Path, case: &str, name: &str) -> std::io::Result<()> {
        use std::io::Write;

        let (folder, mut tunings) = (path.parent().unwrap_or(path), Self::read(path));
        tunings.set(case, name);
        fs::create_dir_all(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        tunings.0.iter().try_for_each(|(case, entry)| writeln!(file, "{case} = {}", entry.name))?;
        Ok(file.persist(path).map(drop)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::weight::Placed;
    use crate::{DType, Device, Weight};

    #[test]
    fn a_line_selects_among_the_candidates_of_its_own_case() {
        let gpu = Gpu::survey("gfx1100").unwrap();
        let stream = Device(Some(gpu.clone())).stream().unwrap();
        let weight = Weight::quantize(&stream, &[0.0; 64 * 256], [64, 256], Format::Q4K).unwrap();
        let Ok(Placed::Gpu(_, packed)) = weight.on(&stream, "test") else { panic!("not on the GPU") };
        let problem = |m| Problem::new(&gpu, packed, m, Operand::Float(DType::F16));
        let case = |format, m| Tunings::case(&gpu, format, Operand::Float(DType::F16), [m, 64, 256]);
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new").join("tunings.txt");
        let find = |m| Tunings::read(&path).find(&gpu, packed, &problem(m));

        let winner = *problem(16).candidates().last().unwrap();
        assert_eq!(find(16), None);
        Tunings::keep(&path, &case(Format::Q4K, 16), &winner.to_string()).unwrap();
        Tunings::keep(&path, &case(Format::Q4K, 64), "portable-m4096-t9x9-k9").unwrap();
        Tunings::keep(&path, &case(Format::Q4_0, 8), &problem(8).choose().to_string()).unwrap();
        assert_eq!([8, 9, 16, 17, 64].map(find), [None, Some(winner), Some(winner), None, None]);

        let edited = fs::read_to_string(&path).unwrap().to_uppercase().replace('\n', "\r\n");
        fs::write(&path, [b"\xEF\xBB\xBF", edited.as_bytes(), b"\xFF=\n= =\nrubbish"].concat()).unwrap();
        assert_eq!(find(16), Some(winner));
    }
}
