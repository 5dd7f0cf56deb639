//! Looks at the program before it starts: whether it can run, and whether it will take a preloaded library.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::{env, io};

use rustix::fs::Access;
use rustix::process::{getgid, getuid};

use crate::support::failure::{Failure, Outcome};

/// Finds the file that `execvp` will run.
pub fn find(name: &OsStr) -> Outcome<PathBuf> {
    if name.is_empty() || name.as_bytes().contains(&b'/') {
        return runnable(name.into()).map_err(|error| failure(name, &error));
    }
    let mut worst = io::ErrorKind::NotFound.into();
    for folder in env::split_paths(&env::var_os("PATH").unwrap_or_else(|| "/bin:/usr/bin".into())) {
        match runnable(folder.join(name)) {
            Ok(file) => return Ok(file),
            Err(error) if folder.join(name).is_file() => worst = error,
            Err(_) => {}
        }
    }
    Err(failure(name, &worst))
}

fn runnable(file: PathBuf) -> io::Result<PathBuf> {
    rustix::fs::access(&file, Access::EXEC_OK)?;
    if file.is_dir() { Err(io::ErrorKind::IsADirectory.into()) } else { Ok(file) }
}

/// Gives a shell's exit code for a program that did not start.
pub fn failure(name: &OsStr, error: &io::Error) -> Failure {
    match error.kind() {
        io::ErrorKind::NotFound => {
            Failure::NotFound(format!("cannot run `{}`: it or its interpreter was not found", name.display()))
        }
        _ => Failure::NotRunnable(format!("cannot run `{}`: {error}", name.display())),
    }
}

/// Why the loader will ignore `LD_PRELOAD` for this file, if it will.
pub fn escapes_preload(file: &Path) -> Option<&'static str> {
    let found = file.metadata().ok()?;
    let changes = |bit, owner, own| found.mode() & bit != 0 && owner != own;
    if changes(libc::S_ISUID, found.uid(), getuid().as_raw()) {
        Some("is setuid")
    } else if changes(libc::S_ISGID, found.gid(), getgid().as_raw()) {
        Some("is setgid")
    } else if !getuid().is_root() && rustix::fs::getxattr(file, "security.capability", &mut [0u8; 0]).is_ok()
    {
        Some("has file capabilities")
    } else {
        is_static(&File::open(file).ok()?)?.then_some("is statically linked")
    }
}

/// Whether a 64-bit ELF file names no loader. `None` for any other file.
fn is_static(file: &File) -> Option<bool> {
    use std::mem::offset_of;

    use libc::Elf64_Ehdr as Header;

    fn bytes<const N: usize>(file: &File, offset: u64) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        file.read_exact_at(&mut bytes, offset).ok().map(|()| bytes)
    }
    bytes(file, 0).filter(|start| start == b"\x7fELF\x02")?;
    let table = u64::from_ne_bytes(bytes(file, offset_of!(Header, e_phoff) as u64)?);
    let count = u16::from_ne_bytes(bytes(file, offset_of!(Header, e_phnum) as u64)?);
    for index in 0..u64::from(count) {
        let entry = table.checked_add(index * size_of::<libc::Elf64_Phdr>() as u64)?;
        if u32::from_ne_bytes(bytes(file, entry)?) == libc::PT_INTERP {
            return Some(false);
        }
    }
    Some(true)
}
