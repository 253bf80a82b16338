//! The tilings that `lowbit tune` saved.

use std::collections::BTreeMap;
use std::sync::{LazyLock, OnceLock};

use lowbit_gpu::{Gpu, Param};

use crate::Format;
use crate::kernel::tunings::Tunings;
use crate::ops::linear::gpu::{Problem, Tiling};
use crate::ops::linear::operand::Operand;
use crate::weight::gpu::Packed;

pub(crate) struct TunedTilings(BTreeMap<String, Entry>);

struct Entry {
    name: String,
    /// The candidate of that name, once a call has looked for it.
    tiling: OnceLock<Option<Tiling>>,
}

impl TunedTilings {
    pub fn of_process() -> &'static Self {
        static TILINGS: LazyLock<TunedTilings> = LazyLock::new(|| TunedTilings::new(Tunings::of_process()));
        &TILINGS
    }

    fn new(tunings: &Tunings) -> Self {
        let entry = |name: &str| Entry { name: name.to_owned(), tiling: OnceLock::new() };
        Self(tunings.iter().map(|(case, name)| (case.to_owned(), entry(name))).collect())
    }

    /// The largest M that shares a tuning with `m`.
    pub fn tokens(m: usize) -> usize {
        if m == 1 { 1 } else { m.next_power_of_two().clamp(8, 4096) }
    }

    /// Names all that the candidates and their times depend on.
    pub fn case(gpu: &Gpu, format: Format, operand: Operand, [m, n, k]: [usize; 3]) -> String {
        let gpu = Tunings::gpu_key(gpu);
        let operand = Param::from(operand);
        format!("{gpu}: {format} {operand} {}x{n}x{k}", Self::tokens(m)).to_lowercase()
    }

    pub fn find(&self, gpu: &Gpu, weight: &Packed, problem: &Problem) -> Option<Tiling> {
        if self.0.is_empty() {
            return None;
        }
        let case = Self::case(gpu, weight.layout.format, problem.operand, [problem.m, weight.rows, weight.columns]);
        let entry = self.0.get(&case)?;
        *entry.tiling.get_or_init(|| {
            let widest = Problem { m: Self::tokens(problem.m), ..*problem };
            widest.candidates().into_iter().find(|tiling| tiling.to_string() == entry.name)
        })
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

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
        let case = |format, m| TunedTilings::case(&gpu, format, Operand::Float(DType::F16), [m, 64, 256]);
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new").join("tunings.txt");
        let find = |m| TunedTilings::new(&Tunings::read(&path)).find(&gpu, packed, &problem(m));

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

    #[test]
    fn lines_saved_by_the_first_release_select_their_tilings() {
        const FILE: &str = "\
survey of sm_90a, sm_90a, 132 units: bf16 bf16 1x8x14336 = skinny-s28
survey of sm_90a, sm_90a, 132 units: iq2_xs bf16 1x8x1536 = decode-m1-t2x1-k4-c2-w16-x16
survey of sm_90a, sm_90a, 132 units: q4_k bf16 512x7168x768 = prefill-m64-g4-c1
survey of sm_90a, sm_90a, 132 units: q8_1 exact<bf16> 1024x6144x4096 = portable-m128-t1x8-k1
";
        let rounded = Operand::Float(DType::Bf16);
        let cases = [
            (Format::Bf16, rounded, [1, 8, 14336]),
            (Format::Iq2Xs, rounded, [1, 8, 1536]),
            (Format::Q4K, rounded, [300, 7168, 768]),
            (Format::Q8_1, Operand::Exact(DType::Bf16), [1000, 6144, 4096]),
        ];
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, FILE).unwrap();
        let tilings = TunedTilings::new(&Tunings::read(&file));
        let gpu = Gpu::survey("sm_90a").unwrap();
        let stream = Device(Some(gpu.clone())).stream().unwrap();
        for ((format, operand, [m, n, k]), line) in cases.into_iter().zip(FILE.lines()) {
            // SAFETY: a survey runs no kernel.
            let weight = unsafe { Weight::hollow(&stream, format, [n, k]) }.unwrap();
            let Ok(Placed::Gpu(_, packed)) = weight.on(&stream, "test") else { panic!("not on the GPU") };
            let found = tilings.find(&gpu, packed, &Problem::new(&gpu, packed, m, operand));
            assert_eq!(found.map(|tiling| tiling.to_string()).as_deref(), line.split(" = ").nth(1));
        }
    }
}
