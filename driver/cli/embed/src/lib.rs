//! Puts the C verbs library inside the command, since `cargo install` copies only executables.
//!
//! The command depends on the library's crate and links none of it, so one cargo builds both from the same
//! dependencies. Stable cargo tells only the compiler where it has put the result, and a build script runs too early.

use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::{env, fs};

use proc_macro::TokenStream;

const VARIABLE: &str = "BAREVERBS_PRELOAD";

/// The library's digest and its bytes, as `Option<(&str, &[u8])>`.
///
/// `BAREVERBS_PRELOAD=FILE` embeds that file in its place, and an empty value embeds nothing.
#[proc_macro]
pub fn library(_: TokenStream) -> TokenStream {
    let value = match file().map(|file| embed(&file).map_err(|why| format!("cannot embed {file:?}: {why}"))) {
        None => "None".to_owned(),
        Some(Ok(pair)) => format!("Some({pair})"),
        Some(Err(message)) => format!("compile_error!({message:?})"),
    };
    // Naming the variable has cargo compile the command again when it changes.
    format!("{{ let _ = option_env!({VARIABLE:?}); {value} }}").parse().expect("the text is an expression")
}

fn file() -> Option<PathBuf> {
    match env::var_os(VARIABLE) {
        Some(file) if file.is_empty() => None,
        Some(file) => Some(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../..").join(file)),
        // `cargo check` gives an .rmeta, and a static target no such argument.
        None => env::args_os().find_map(|argument| {
            let rlib = argument.to_str()?.strip_prefix("bareverbs_preload=")?;
            Some(format!("{}.so", rlib.strip_suffix(".rlib")?).into())
        }),
    }
}

fn embed(file: &Path) -> Result<String, Box<dyn std::error::Error>> {
    let bytes = fs::read(file)?;
    if !bytes.starts_with(b"\x7fELF") {
        return Err("it is not a shared library".into());
    }
    let mut hasher = DefaultHasher::new();
    hasher.write(&bytes);
    Ok(format!("(\"{:016x}\", include_bytes!({:?}))", hasher.finish(), file.canonicalize()?))
}
