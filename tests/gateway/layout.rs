//! The map in `ARCHITECTURE.md` is the code's: imports go downward, and never in a circle.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use crate::manual::{ROOT, files_in, read};

/// A module's path from the crate's root.
type Module = Vec<String>;

/// What each file under `src` imports, as paths from the crate's root, and which of them it exports again.
fn imports() -> BTreeMap<Module, Vec<(Module, bool)>> {
    let file = |path: std::path::PathBuf| {
        let name = path.strip_prefix(ROOT).unwrap().with_extension("");
        let module: Module = name
            .iter()
            .skip(1)
            .map(|part| part.to_str().unwrap().to_owned())
            .filter(|part| part != "mod")
            .collect();
        let text = read(&path);
        let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
        let mut paths = Vec::new();
        for (start, is_export) in [("\nuse ", false), ("\npub use ", true)] {
            for tree in code.split(start).skip(1).map(|rest| rest.split(';').next().unwrap()) {
                paths.extend(expand(tree).iter().map(|path| (absolute(&module, path), is_export)));
            }
        }
        // A path may also be written out where it is used.
        for rest in code.split("crate::").skip(1).filter(|rest| !rest.starts_with('{')) {
            let path =
                rest.split(|c: char| !c.is_ascii_alphanumeric() && c != '_' && c != ':').next().unwrap();
            if !path.ends_with(':') {
                paths.push((path.split("::").map(str::to_owned).collect(), false));
            }
        }
        (module, paths)
    };
    files_in("src".as_ref(), "rs").into_iter().map(file).collect()
}

/// `a::{b, c::{d, e}}` gives `a::b`, `a::c::d` and `a::c::e`.
fn expand(tree: &str) -> Vec<String> {
    let mut prefixes = vec![String::new()];
    let mut paths = Vec::new();
    let mut word = String::new();
    for c in tree.chars().chain([',']) {
        if !"{},".contains(c) {
            word.push(c);
            continue;
        }
        let path = word.split_whitespace().next().map(|name| format!("{}{name}", prefixes.last().unwrap()));
        word.clear();
        if c == '{' {
            prefixes.extend(path)
        } else {
            paths.extend(path)
        }
        if c == '}' {
            prefixes.pop();
        }
    }
    paths
}

/// Another crate's path comes out as one of this module's own, which imports nothing.
fn absolute(from: &Module, path: &str) -> Module {
    let mut module = from.clone();
    for part in path.split("::") {
        match part {
            "crate" => module.clear(),
            "super" => drop(module.pop()),
            "self" => {}
            name => module.push(name.to_owned()),
        }
    }
    module
}

/// The file that defines what `path` names.
fn definition(path: &Module, files: &BTreeMap<Module, Vec<(Module, bool)>>) -> Option<Module> {
    let len = (1..=path.len()).rev().find(|len| files.contains_key(&path[..*len]))?;
    let export = files[&path[..len]]
        .iter()
        .find(|(export, is_export)| *is_export && export != path && export.last() == path.get(len));
    export.map_or(Some(path[..len].to_vec()), |(export, _)| definition(export, files))
}

#[test]
fn modules_import_only_from_lower_rows_of_the_map() {
    let map = read("ARCHITECTURE.md");
    let section = map.split("\n## ").find(|section| section.starts_with("Modules")).unwrap();
    let rows = section.lines().filter(|line| line.starts_with("| `"));
    let ranks: HashMap<&str, usize> = rows.map(|row| row.split('`').nth(1).unwrap()).zip(0..).collect();

    for (module, paths) in imports().iter().filter(|(module, _)| !["lib", "main"].contains(&&*module[0])) {
        let rank = ranks.get(&*module[0]).unwrap_or_else(|| panic!("{module:?} is not on the map"));
        for (path, _) in paths {
            assert!(ranks[&*path[0]] >= *rank, "{module:?} imports {path:?}, which is above it");
        }
    }
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    let files = imports();
    let used = |(module, paths): (&Module, &Vec<(Module, bool)>)| {
        let used =
            paths.iter().filter(|(_, is_export)| !is_export).filter_map(|(path, _)| definition(path, &files));
        (module.join("::"), used.filter(|used| used != module).map(|used| used.join("::")).collect())
    };
    let mut left: BTreeMap<String, BTreeSet<String>> = files.iter().map(used).collect();
    assert!(left["controller::reload"].contains("dataplane::listeners"), "exports aren't followed");

    // Whatever imports nothing that is left, or is imported by nothing that is left, is in no circle.
    loop {
        let imported: BTreeSet<_> = left.values().flatten().cloned().collect();
        let gone: BTreeSet<_> = left
            .extract_if(.., |file, used| used.is_empty() || !imported.contains(file))
            .map(|(file, _)| file)
            .collect();
        if gone.is_empty() {
            break;
        }
        for used in left.values_mut() {
            used.retain(|file| !gone.contains(file));
        }
    }
    assert!(left.is_empty(), "{left:#?}");
}
