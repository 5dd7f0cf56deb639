//! Builds and runs the C program that answers claims from a set of headers.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use super::claims::Claim;

/// A set of headers: the C that includes them, and the compiler that finds them.
pub struct Headers {
    prelude: &'static str,
    compiler: Command,
}

pub fn verbs() -> Headers {
    Headers { prelude: "#include <infiniband/mlx5dv.h>\n", compiler: Command::new("gcc") }
}

/// The kernel's own headers, compiled as a module would be. `LINUX_HEADERS` names a directory that has both the
/// common package's tree and one architecture's generated headers, as /usr/src does by default.
pub fn linux() -> Headers {
    let (arch, flavour) = if cfg!(target_arch = "aarch64") { ("arm64", "-arm64") } else { ("x86", "-amd64") };
    let root = PathBuf::from(env::var_os("LINUX_HEADERS").unwrap_or("/usr/src".into()));
    let trees = fs::read_dir(&root).into_iter().flatten().map(|entry| entry.unwrap().path());
    let Some(stem) = trees
        .filter_map(|tree| Some(tree.to_str()?.strip_suffix(flavour)?.to_owned()))
        .filter(|stem| stem.contains("linux-headers-6.12") && fs::exists(format!("{stem}-common")).unwrap())
        .max()
    else {
        panic!("{} has no linux-headers-6.12*{flavour}; run .ci/suites/10-headers", root.display());
    };

    let mut compiler = Command::new("gcc");
    compiler.args(["-nostdinc", "-D__KERNEL__", "-DKBUILD_MODNAME=\"probe\"", "-DCC_USING_FENTRY"]);
    for uapi in ["", "/uapi"] {
        compiler.args([
            format!("-I{stem}-common/arch/{arch}/include{uapi}"),
            format!("-I{stem}{flavour}/arch/{arch}/include/generated{uapi}"),
            format!("-I{stem}-common/include{uapi}"),
        ]);
    }
    compiler
        .args([format!("-I{stem}{flavour}/include"), format!("-I{stem}{flavour}/include/generated/uapi")]);
    Headers { prelude: include_str!("linux.h"), compiler }
}

impl Headers {
    /// Two numbers for each claim.
    pub fn answer(mut self, claims: &[Claim]) -> Vec<(u64, u64)> {
        // The name stands on the statement's line so that a compiler error shows it.
        let body: String = claims.iter().map(|c| format!("    {}; // {}\n", c.statement, c.name)).collect();
        let directory = tempfile::tempdir().unwrap();
        let (source, program) = (directory.path().join("probe.c"), directory.path().join("probe"));
        let macros = include_str!("probe.h");
        fs::write(&source, format!("{}{macros}int main(void) {{\n{body}}}\n", self.prelude)).unwrap();
        run(self.compiler.args(["-O1", "-w", "-fno-strict-aliasing", "-o"]).args([&program, &source]));

        let output = run(&mut Command::new(program));
        let pairs = output.lines().map(|line| line.split_once(' ').unwrap());
        let answers: Vec<_> = pairs.map(|(a, b)| (a.parse().unwrap(), b.parse().unwrap())).collect();
        assert_eq!(answers.len(), claims.len());
        answers
    }
}

fn run(command: &mut Command) -> String {
    let name = command.get_program().display().to_string();
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {name}: {error}"));
    assert!(
        output.status.success(),
        "{name}: {}\n{}",
        output.status,
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}
