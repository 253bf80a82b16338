//! No folder of this crate or of the runner depends on itself by way of the folders beside it, in Rust or through `#include`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

/// A module, a file or a folder, as the names that lead to it from `src`.
type Place = Vec<String>;
/// For each folder, the folders beside it that it uses.
type Graph = BTreeMap<Place, BTreeSet<Place>>;

fn src_of(package: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(package).join("src")
}

fn files(src: &Path, folder: &Place) -> Vec<Place> {
    let mut found = Vec::new();
    for entry in fs::read_dir(src.join(folder.join("/"))).unwrap().map(Result::unwrap) {
        let place = [&folder[..], &[entry.file_name().into_string().unwrap()]].concat();
        if entry.path().is_dir() {
            found.extend(files(src, &place));
        } else {
            found.push(place);
        }
    }
    found
}

/// The paths of the `use` tree at the start of `text`, and the text after it.
fn use_tree(text: &str) -> (Vec<Place>, &str) {
    let text = text.trim_start();
    if let Some(mut rest) = text.strip_prefix('{') {
        let mut paths = Vec::new();
        loop {
            let (branch, after) = use_tree(rest);
            paths.extend(branch);
            let end = after.find([',', '}']).unwrap();
            rest = &after[end + 1..];
            if after[end..].starts_with('}') {
                return (paths, rest);
            }
        }
    }
    let (name, rest) = text.split_at(text.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(text.len()));
    let (tails, rest) = rest.strip_prefix("::").map_or((vec![Place::new()], rest), use_tree);
    (tails.into_iter().map(|tail| [vec![name.to_owned()], tail].concat()).collect(), rest)
}

/// Follows a path of Rust or of an `#include`.
fn resolve(mut place: Place, path: impl IntoIterator<Item = String>) -> Place {
    for name in path {
        match name.as_str() {
            "crate" => place.clear(),
            "super" | ".." => drop(place.pop()),
            _ => place.push(name),
        }
    }
    place
}

/// What a file names, outside its comments and its unit tests.
fn uses(src: &Path, file: &Place, exports: &[Place]) -> Vec<Place> {
    let text = fs::read_to_string(src.join(file.join("/"))).unwrap();
    let (name, folder) = file.split_last().unwrap();
    let Some(stem) = name.strip_suffix(".rs") else {
        let paths = text.lines().filter_map(|line| line.strip_prefix("#include \"")?.split('"').next());
        return paths.map(|path| resolve(folder.to_vec(), path.split('/').map(String::from))).collect();
    };
    let module = resolve(folder.to_vec(), (stem != "mod").then(|| stem.to_owned()));
    let lines = text.lines().take_while(|&line| line != "mod tests {");
    let code: String = lines.filter(|line| !line.trim_start().starts_with("//")).collect();
    // Cases and benchmarks may call any op as a user would.
    let is_a_user = module.iter().any(|name| name == "cases" || name == "bench");

    let mut places = Vec::new();
    for (start, _) in code.match_indices("crate::").chain(code.match_indices("super::")) {
        if code[..start].ends_with("::") {
            continue;
        }
        for path in use_tree(&code[start..]).0 {
            let place = resolve(module.clone(), path);
            let export = exports.iter().find(|export| export.last() == place.first() && !is_a_user);
            places.push(export.cloned().unwrap_or(place));
        }
    }
    places
}

fn graph(src: &Path) -> Graph {
    let root = fs::read_to_string(src.join("lib.rs")).unwrap();
    let exports: Vec<Place> = root.split("pub use ").skip(1).flat_map(|rest| use_tree(rest).0).collect();
    let is_folder = |place: &[String]| src.join(place.join("/")).is_dir();
    let mut graph = Graph::new();
    for file in files(src, &Place::new()).into_iter().filter(|file| file.last().unwrap() != "tests.rs") {
        for used in uses(src, &file, &exports) {
            let Some(fork) = file.iter().zip(&used).position(|(a, b)| a != b) else { continue };
            let from = &file[..=fork];
            let to = &used[..=fork];
            if is_folder(from) && is_folder(to) {
                graph.entry(from.to_vec()).or_default().insert(to.to_vec());
            }
        }
    }
    graph
}

/// The folders that lie on a cycle or lead to one.
fn tangled(mut graph: Graph) -> Graph {
    loop {
        let before = graph.clone();
        graph.values_mut().for_each(|used| used.retain(|folder| before.contains_key(folder)));
        graph.retain(|_, used| !used.is_empty());
        if graph == before {
            return graph;
        }
    }
}

#[test]
fn no_folders_import_each_other() {
    assert_eq!(tangled(graph(&src_of("lowbit-model"))), Graph::new());
    let mut graph = graph(&src_of("lowbit"));
    assert_eq!(tangled(graph.clone()), Graph::new());

    // The test sees the imports that there are: one that answers any of these makes a cycle.
    let place = |path: &str| Place::from_iter(path.split('/').map(String::from));
    for (user, used) in [("ops", "kernel"), ("ops", "testing"), ("tools", "ops"), ("ops/moe", "ops/linear")] {
        graph.entry(place(used)).or_default().insert(place(user));
        assert!(tangled(graph.clone()).contains_key(&place(used)), "{user} was not seen to use {used}");
        graph.get_mut(&place(used)).unwrap().remove(&place(user));
    }
}
