//! Which of a repository's GGUF files a `QUANT` stands for.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use super::name::is_plain_path;

/// What is taken from a repository of several files if no `QUANT` is given, as in llama.cpp.
pub(super) const DEFAULT_QUANT: &str = "q4_k_m";

/// The paths of the parts of the one model among `files` whose name ends in `quant`, or else why there is none.
pub(super) fn select(files: &[String], quant: Option<&str>) -> Result<Vec<String>, String> {
    let models: BTreeSet<_> = files.iter().filter(|file| is_model(file)).map(|file| parts_of(file)).collect();
    let stems = || models.iter().map(|(stem, _)| stem.as_str());
    let wanted = quant.unwrap_or(DEFAULT_QUANT).to_lowercase();
    let is_wanted = |stem: &str| {
        let stem = stem.to_lowercase();
        stem.strip_suffix(&wanted).is_some_and(|rest| rest.is_empty() || rest.ends_with(['-', '.', '_', '/']))
    };
    let is_only_one = quant.is_none() && models.len() == 1;
    let matching: Vec<_> = models.iter().filter(|(stem, _)| is_only_one || is_wanted(stem)).collect();
    match matching[..] {
        [(_, parts)] => Ok(parts.clone()),
        [] => Err(format!("it has no GGUF file for {wanted}; its files are {}", Vec::from_iter(stems()).join(", "))),
        _ => {
            let stems = Vec::from_iter(stems().filter(|stem| is_wanted(stem))).join(", ");
            Err(format!("{wanted} could be any of {stems}; give more of the name after the colon"))
        }
    }
}

/// Whether `file` is a language model, and not the vision tower or the importance matrix that lies beside one.
pub(super) fn is_model(file: &str) -> bool {
    let name = file.rsplit('/').next().unwrap_or(file).to_lowercase();
    let is_companion = name.contains("mmproj") || name.starts_with("imatrix");
    is_plain_path(file) && name.ends_with(".gguf") && !is_companion
}

/// A file's path less its part number and extension, and the paths of all parts of its model.
fn parts_of(file: &str) -> (String, Vec<String>) {
    let (stem, extension) = file.rsplit_once('.').unwrap_or((file, ""));
    let split = || {
        let (numbered, count) = stem.rsplit_once("-of-")?;
        let (stem, number) = numbered.rsplit_once('-')?;
        let total: u32 = count.parse().ok().filter(|&total| total > 0 && count.len() == 5 && number.len() == 5)?;
        Some((stem.to_owned(), (1..=total).map(|part| format!("{stem}-{part:05}-of-{count}.{extension}")).collect()))
    };
    split().unwrap_or_else(|| (stem.to_owned(), vec![file.to_owned()]))
}

/// The files of a snapshot and of its folders, as the hub names them.
pub(super) fn files_in(snapshot: &Path) -> Vec<String> {
    let mut files = Vec::new();
    for entry in fs::read_dir(snapshot).into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        match entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            true => files.extend(files_in(&entry.path()).into_iter().map(|file| format!("{name}/{file}"))),
            false => files.push(name),
        }
    }
    files
}
