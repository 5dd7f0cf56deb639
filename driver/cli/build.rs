//! Builds the C verbs library for the command to embed, since `cargo install` copies only executables.
//!
//! `BAREVERBS_PRELOAD=FILE` embeds that file in its place, and an empty value embeds nothing.

use std::error::Error;
use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const VARIABLE: &str = "BAREVERBS_PRELOAD";
const LIBRARY: &str = "libbareverbs_preload.so";
/// The crates that go into the library, from the root of the workspace.
const CRATES: [&str; 4] = ["hwmodel", "nicsim", "driver", "driver/preload"];

fn main() {
    if let Err(error) = embed() {
        println!("cargo::error=cannot embed {LIBRARY}: {error}");
        println!("cargo::error={VARIABLE}=FILE embeds one that is already built, and an empty value none");
    }
}

fn embed() -> Result<()> {
    println!("cargo::rerun-if-env-changed={VARIABLE}");
    println!("cargo::rerun-if-env-changed=CLIPPY_ARGS");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let root = Path::new(&env::var("CARGO_MANIFEST_DIR")?).join("../..").canonicalize()?;
    let bytes = match env::var_os(VARIABLE) {
        Some(file) if file.is_empty() => Vec::new(),
        Some(file) => read_library(watch(&root.join(file)))?,
        None if env::var_os("CLIPPY_ARGS").is_some() => Vec::new(),
        None => read_library(&build(&root, &out)?)?,
    };
    let mut hasher = DefaultHasher::new();
    hasher.write(&bytes);
    println!("cargo::rustc-env=BAREVERBS_PRELOAD_DIGEST={:016x}", hasher.finish());
    Ok(fs::write(out.join(LIBRARY), bytes)?)
}

fn watch(path: &Path) -> &Path {
    println!("cargo::rerun-if-changed={}", path.display());
    path
}

fn read_library(file: &Path) -> Result<Vec<u8>> {
    match fs::read(file) {
        Ok(bytes) if bytes.starts_with(b"\x7fELF") => Ok(bytes),
        Ok(_) => Err(format!("{} is not a shared library", file.display()).into()),
        Err(error) => Err(format!("{}: {error}", file.display()).into()),
    }
}

/// Runs a second cargo, with this one's profile and target, and gives the library's path.
fn build(root: &Path, out: &Path) -> Result<PathBuf> {
    watch(&root.join("Cargo.toml"));
    watch(&root.join("Cargo.lock"));
    for folder in CRATES {
        watch(&root.join(folder).join("Cargo.toml"));
        watch(&root.join(folder).join("src"));
    }

    // Each selection of packages has an OUT_DIR of its own, and they all share the profile's folder above it.
    let shared = out.ancestors().find(|folder| folder.ends_with("build")).and_then(Path::parent);
    let (target_folder, target) = (shared.unwrap_or(out).join("preload"), env::var("TARGET")?);
    let profile_folder = match shared.and_then(Path::file_name) {
        Some(name) => name.to_string_lossy().into_owned(),
        None => env::var("PROFILE")?,
    };
    let profile = if profile_folder == "debug" { "dev" } else { &profile_folder };

    let mut cargo = Command::new(env::var("CARGO")?);
    cargo.args(["build", "--package", "bareverbs-preload", "--lib", "--locked"]);
    cargo.args(["--profile", profile, "--target", &target]).current_dir(root);
    // The outer cargo holds the locks of its own folders.
    cargo.env("CARGO_TARGET_DIR", &target_folder).env("CARGO_BUILD_BUILD_DIR", &target_folder);
    cargo.env("RUSTC_WRAPPER", "").env("RUSTC_WORKSPACE_WRAPPER", "");
    cargo.env("CARGO_ENCODED_RUSTFLAGS", flags_without_loom());
    // Nothing says whether the outer cargo may use the network, so it is used only for crates that are missing.
    let succeeds = |cargo: &mut Command| cargo.stdout(Stdio::null()).status().map(|status| status.success());
    if !succeeds(cargo.env("CARGO_NET_OFFLINE", "true"))? && !succeeds(with_outer_network(&mut cargo))? {
        return Err("its build failed".into());
    }
    Ok(target_folder.join(target).join(profile_folder).join(LIBRARY))
}

fn with_outer_network(cargo: &mut Command) -> &mut Command {
    match env::var_os("CARGO_NET_OFFLINE") {
        Some(setting) => cargo.env("CARGO_NET_OFFLINE", setting),
        None => cargo.env_remove("CARGO_NET_OFFLINE"),
    }
}

/// Under loom, nicsim works only inside loom's own tests.
fn flags_without_loom() -> String {
    let flags = env::var("CARGO_ENCODED_RUSTFLAGS").unwrap_or_default().replace("--cfg\x1f", "--cfg=");
    flags.split('\x1f').filter(|&flag| flag != "--cfg=loom").collect::<Vec<_>>().join("\x1f")
}
