//! Finds the C verbs library, and has the program's loader take it.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, io};

use super::store;
use crate::support::failure::{Failure, Outcome};

const VARIABLE: &str = "BAREVERBS_PRELOAD";
const STEM: &str = "libbareverbs_preload";
/// The digest and the bytes.
static EMBEDDED: Option<(&str, &[u8])> = bareverbs_embed::library!();

/// Adds the library to `LD_PRELOAD`, in place of an outer run's.
pub fn preload(command: &mut Command) -> Outcome {
    let file = locate()?;
    if chosen().is_some() {
        // An inner run may work in another folder.
        command.env(VARIABLE, &file);
    }
    let library = store::plain(&file).map_or_else(|| store::link_to(&file), |plain| Ok(plain.to_owned()))?;

    // The user's libraries stay in front: a sanitizer must be first, and a tracer of verbs calls passes them on.
    let existing = env::var_os("LD_PRELOAD").unwrap_or_default();
    let entries = existing.as_bytes().split(|byte| b": ".contains(byte)).map(OsStr::from_bytes);
    let is_ours = |entry: &OsStr| {
        let name = Path::new(entry).file_name().unwrap_or_default();
        entry == library.as_str() || name.to_string_lossy().contains(STEM)
    };
    let kept = entries.filter(|entry| !entry.is_empty() && !is_ours(entry));
    command.env("LD_PRELOAD", kept.chain([library.as_ref()]).collect::<Vec<_>>().join(OsStr::new(":")));

    // AddressSanitizer insists on being the first library, lest another replace `malloc`. Ours does not.
    const ANY_ORDER: &str = "verify_asan_link_order=0";
    let options = env::var_os("ASAN_OPTIONS").filter(|options| !options.is_empty());
    if !options.as_ref().is_some_and(|options| options.to_string_lossy().contains(ANY_ORDER)) {
        let all: Vec<OsString> = std::iter::once(ANY_ORDER.into()).chain(options).collect();
        command.env("ASAN_OPTIONS", all.join(OsStr::new(":")));
    }
    Ok(())
}

fn chosen() -> Option<OsString> {
    env::var_os(VARIABLE).filter(|file| !file.is_empty())
}

fn locate() -> Outcome<PathBuf> {
    match (chosen(), EMBEDDED) {
        (Some(file), _) => loadable(file.as_ref()).map_err(|error| {
            Failure::new(format!("cannot load {} (from {VARIABLE}): {error}", file.display()))
        }),
        (None, None) => Err(Failure::new(format!(
            "this command was built without the C verbs library; set {VARIABLE} to the path of {STEM}.so, \
             or build it again with {VARIABLE} unset"
        ))),
        (None, Some((digest, bytes))) => store::keep_library(&format!("{STEM}-{digest}.so"), bytes),
    }
}

/// The loader would only warn, and run the program on the system's libibverbs.
fn loadable(path: &Path) -> io::Result<PathBuf> {
    let mut magic = [0; 4];
    if !path.metadata()?.is_file() || File::open(path)?.read(&mut magic).is_err() || magic != *b"\x7fELF" {
        return Err(io::Error::other("it is not a shared library"));
    }
    store::allows_code(path)?;
    path.canonicalize()
}
