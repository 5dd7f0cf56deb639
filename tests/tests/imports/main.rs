//! Which module may import which.

mod sources;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use sources::{Import, imports};

/// A module may import those of its own layer and of earlier ones.
type Layers = &'static [&'static [&'static str]];

const COMMAND: Layers = &[&["support"], &["commands"]];

#[test]
fn the_command() {
    let all = imports_of("driver/cli/src/main.rs");
    let command = |path: &str| Some(path.strip_prefix("crate::commands::")?.split("::").next()?.to_owned());
    let crosses =
        |import: &Import| command(&import.from).zip(command(&import.to)).is_some_and(|(a, b)| a != b);
    assert_none([upward(&all, COMMAND), breaches(&all, "a command imports another", crosses), circles(&all)]);
}

#[test]
fn a_broken_rule_is_found() {
    let folder = tempfile::tempdir().unwrap();
    let check = |low: &str| {
        let root = "mod high; mod low; pub use high::{Named as Renamed}; pub use high::*;";
        let high = "use crate::low::Low; pub struct Named; pub struct Globbed;";
        for (file, text) in [("lib.rs", root), ("high.rs", high), ("low.rs", low)] {
            fs::write(folder.path().join(file), text).unwrap();
        }
        let all = imports(&folder.path().join("lib.rs"));
        (upward(&all, &[&["low"], &["high"]]), circles(&all).len())
    };
    for harmless in [
        "// use crate::high::Named;",
        "/// [`crate::Renamed`]\nconst TEXT: &str = \"crate::Renamed\";",
        "#[cfg(test)] mod tests { use crate::Renamed; } #[test] fn f<A, B>() { crate::Renamed; }",
    ] {
        assert_eq!(check(harmless), (vec![], 0), "{harmless}");
    }
    for broken in [
        "use super::high::Named;",
        "use crate::{low::{self as me}, Renamed};",
        "fn f() { vec![crate::Globbed]; }",
        "#[cfg(test)] mod tests; mod inner { type T = super::super::Renamed; }",
    ] {
        let (upward, circles) = check(broken);
        assert!(
            matches!(&upward[..], [only] if only.contains("imports crate::high")),
            "{broken}: {upward:?}"
        );
        assert_eq!(circles, 2, "{broken}");
    }
}

fn imports_of(root: &str) -> BTreeSet<Import> {
    imports(&Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap().join(root))
}

#[track_caller]
fn assert_none<const N: usize>(breaches: [Vec<String>; N]) {
    assert!(breaches.concat().is_empty(), "\n{}", breaches.concat().join("\n"));
}

fn breaches(all: &BTreeSet<Import>, rule: &str, breaks: impl Fn(&Import) -> bool) -> Vec<String> {
    let describe = |Import { from, to, .. }: &Import| format!("{from} imports {to}: {rule}");
    all.iter().filter(|import| breaks(import)).map(describe).collect()
}

/// The crate's root is above every layer.
fn upward(all: &BTreeSet<Import>, layers: Layers) -> Vec<String> {
    let layer = |path: &str| match path.split("::").nth(1) {
        Some(name) => layers.iter().position(|layer| layer.contains(&name)),
        None => Some(layers.len()),
    };
    breaches(all, "that is a higher layer, or one of the two has no layer", |import| {
        import.to_file.is_some()
            && layer(&import.from).zip(layer(&import.to)).is_none_or(|(from, to)| to > from)
    })
}

/// Each import between files that leads back to where it started.
fn circles(all: &BTreeSet<Import>) -> Vec<String> {
    let mut edges = BTreeMap::<&Path, Vec<&Path>>::new();
    all.iter().for_each(|import| edges.entry(&import.file).or_default().extend(import.to_file.as_deref()));
    breaches(all, "that is part of a circle", |import| {
        let mut pending = Vec::from_iter(import.to_file.as_deref().filter(|&to| to != import.file));
        let mut reached = BTreeSet::new();
        while let Some(file) = pending.pop() {
            pending.extend(edges.get(file).filter(|_| reached.insert(file)).into_iter().flatten());
        }
        reached.contains(&*import.file)
    })
}
