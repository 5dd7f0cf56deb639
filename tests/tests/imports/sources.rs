//! Reads a crate's sources, and finds where each path in them leads. Comments and test code are left out.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// The segments of a path. Those inside the crate start with `crate`.
type Segments = Vec<String>;

/// One file's use of an item.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Import {
    pub file: PathBuf,
    /// The module that names the item, such as `crate::hca::port`.
    pub from: String,
    /// The module that defines the item, or for another crate's the whole path.
    pub to: String,
    pub to_file: Option<PathBuf>,
}

#[derive(Default)]
struct Module {
    file: PathBuf,
    paths: Vec<Segments>,
    /// What `use` brings in, by name.
    bound: BTreeMap<String, Segments>,
    words: BTreeSet<String>,
}

#[derive(Default)]
struct Crate(BTreeMap<Segments, Module>);

pub fn imports(root: &Path) -> BTreeSet<Import> {
    let mut all = Crate::default();
    all.read(&["crate".into()], root, root.parent().unwrap());
    let all = &all;
    let of_module = all.0.iter().flat_map(|(name, module)| {
        module.paths.iter().map(move |path| {
            let to = all.resolve(name, path);
            let to_file = all.0.get(&to).map(|module| module.file.clone());
            Import { file: module.file.clone(), from: name.join("::"), to: to.join("::"), to_file }
        })
    });
    of_module.collect()
}

fn is(token: Option<&TokenTree>, text: &str) -> bool {
    token.is_some_and(|token| !matches!(token, TokenTree::Group(_)) && token.to_string() == text)
}

fn inside(token: Option<&TokenTree>, delimiter: Delimiter) -> Option<Vec<TokenTree>> {
    let TokenTree::Group(group) = token? else { return None };
    (group.delimiter() == delimiter).then(|| group.stream().into_iter().collect())
}

/// Takes one path, or a tree of them, off the front of `tokens`. Each comes with the name that `use` would give it.
fn take_paths(tokens: &mut &[TokenTree], mut path: Segments) -> Vec<(String, Segments)> {
    while let Some(token) = tokens.split_off_first() {
        if let Some(list) = inside(Some(token), Delimiter::Brace) {
            let branches = list.split(|token| is(Some(token), ",")).filter(|branch| !branch.is_empty());
            return branches.flat_map(|mut branch| take_paths(&mut branch, path.clone())).collect();
        }
        path.extend(Some(token.to_string()).filter(|word| word != "self" || path.is_empty()));
        if !is(tokens.first(), ":") || !is(tokens.get(1), ":") {
            break;
        }
        *tokens = &tokens[2..];
    }
    let alias = tokens.get(1).filter(|_| is(tokens.first(), "as")).map(ToString::to_string);
    vec![(alias.unwrap_or_else(|| path.last().unwrap().clone()), path)]
}

/// Drops the item, statement or field that `tokens` starts with.
fn skip_item(tokens: &mut &[TokenTree]) {
    let mut may_be_generic = false;
    while let Some(token) = tokens.split_off_first().map(Some) {
        may_be_generic |= ["fn", "impl", "struct", "type", "static"].iter().any(|word| is(token, word));
        if is(token, ";") || is(token, ",") && !may_be_generic || inside(token, Delimiter::Brace).is_some() {
            return;
        }
    }
}

impl Crate {
    fn read(&mut self, name: &[String], file: &Path, folder: &Path) {
        let text = fs::read_to_string(file).unwrap_or_else(|error| panic!("{}: {error}", file.display()));
        self.scan(name, file, folder, &Vec::from_iter(text.parse::<TokenStream>().unwrap()));
    }

    fn scan(&mut self, name: &[String], file: &Path, folder: &Path, mut tokens: &[TokenTree]) {
        let mut chosen_file = None;
        self.0.entry(name.into()).or_default().file = file.into();
        while let [token, rest @ ..] = tokens {
            let module = self.0.get_mut(name).unwrap();
            let is_use = is(Some(token), "use") && !is(rest.first(), "<");
            let is_word = matches!(token, TokenTree::Ident(_));
            if is_use || is_word && is(rest.first(), ":") && is(rest.get(1), ":") {
                tokens = &tokens[usize::from(is_use)..];
                for (alias, path) in take_paths(&mut tokens, Vec::new()) {
                    module
                        .bound
                        .extend((is_use && path[0] != alias && alias != "*").then(|| (alias, path.clone())));
                    module.paths.push(path);
                }
                continue;
            }
            tokens = rest;
            if let (true, Some(attribute)) = (is(Some(token), "#"), inside(rest.first(), Delimiter::Bracket))
            {
                let text = TokenStream::from_iter(attribute).to_string().replace(' ', "");
                if text == "test" || text == "cfg(test)" || text.starts_with("cfg(all(test,") {
                    skip_item(&mut tokens);
                } else if let Some(path) = text.strip_prefix("path=") {
                    chosen_file = Some(file.with_file_name(path.trim_matches('"')));
                }
            } else if is(Some(token), "pub") && inside(rest.first(), Delimiter::Parenthesis).is_some() {
                tokens = &rest[1..];
            } else if let (true, [TokenTree::Ident(child), body, rest @ ..]) = (is(Some(token), "mod"), rest)
            {
                let (name, folder) = ([name, &[child.to_string()]].concat(), folder.join(child.to_string()));
                let own_file = Some(folder.with_extension("rs")).filter(|file| file.exists());
                match inside(Some(body), Delimiter::Brace) {
                    Some(body) => self.scan(&name, file, &folder, &body),
                    None => self.read(
                        &name,
                        &chosen_file.take().or(own_file).unwrap_or(folder.join("mod.rs")),
                        &folder,
                    ),
                }
                tokens = rest;
            } else if let TokenTree::Group(group) = token {
                self.scan(name, file, folder, &Vec::from_iter(group.stream()));
            } else if is_word {
                module.words.insert(token.to_string());
            }
        }
    }

    /// Follows a path that stands in the module `at`, through re-exports, to the module that defines what it names.
    fn resolve(&self, at: &[String], path: &[String]) -> Segments {
        let is_local = ["crate", "self", "super"].contains(&path[0].as_str())
            || self.0[at].bound.contains_key(&path[0])
            || self.0.contains_key(&[at, &path[..1]].concat());
        if is_local { self.find(at, path).unwrap() } else { path.into() }
    }

    /// `None` if `at` has nothing by the path's first name.
    fn find(&self, at: &[String], path: &[String]) -> Option<Segments> {
        let [first, rest @ ..] = path else { return Some(at.into()) };
        let (module, child) = (self.0.get(at)?, [at, &path[..1]].concat());
        let within = |next: &[String]| self.find(next, rest).or(Some(next.into()));
        match first.as_str() {
            "crate" => within(&at[..1]),
            "self" => within(at),
            "super" => within(&at[..at.len() - 1]),
            _ if self.0.contains_key(&child) => within(&child),
            _ if let Some(bound) = module.bound.get(first) => Some(self.resolve(at, &[bound, rest].concat())),
            // Macros define names too, so a mention of the name stands for its definition.
            _ if first == "*" || module.words.contains(first) => Some(at.into()),
            _ => {
                let globs = module.paths.iter().filter(|path| path.last().unwrap() == "*");
                let children = globs.map(|glob| self.resolve(at, glob)).filter(|glob| glob.len() > at.len());
                children.filter_map(|child| self.find(&child, path)).next()
            }
        }
    }
}
