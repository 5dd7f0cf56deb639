//! Cases 14 and 15: what can be lent, and what a loan leaves behind.
#![allow(unsafe_code, reason = "signals a thread")]

use std::fs::File;
use std::os::fd::AsRawFd;
use std::ptr::null_mut;

use bareverbs::{Access, Error, Remote, Request, Status, cache};
use libc::{MAP_PRIVATE, MAP_SHARED, PROT_READ};

use crate::cases::kit::link::Loopback;
use crate::cases::kit::pages::{LEN, PRIVATE, Pages, READ_WRITE, fill, replace, static_buffer, succeeds};
use crate::cases::kit::scene::Scene;
use crate::memory::{pattern, same_bytes};
use crate::verdict::{Checked, for_each, same};

pub fn every_kind(scene: &Scene) -> Checked {
    static CONSTANT: [u8; 5000] = [7; _];
    let mut link = scene.open()?;
    same_bytes("a constant", &link.carry_lent(&CONSTANT)?, &CONSTANT)?;
    for memory in [static_buffer(), &mut [0; 5000]] {
        (1..3).try_for_each(|seed| link.lends_new_bytes(memory, seed))?;
    }

    let file: File = tempfile::tempfile()?;
    let map = |rights, sharing| Pages::map(null_mut(), LEN, rights, sharing, file.as_raw_fd());
    let hits = cache::counters().hits;
    let kinds = [(PROT_READ, MAP_SHARED), (PROT_READ, MAP_PRIVATE), (READ_WRITE, MAP_PRIVATE)];
    for_each("(rights, sharing)", kinds, |(rights, sharing)| {
        let memory = map(rights, sharing)?;
        (1..3).try_for_each(|seed| {
            // Cutting the file short takes its pages from every mapping, and raises no event.
            file.set_len(0)?;
            std::os::unix::fs::FileExt::write_all_at(&file, &pattern(seed, LEN), 0)?;
            same_bytes("the file", &link.carry_lent(&memory)?, &pattern(seed, LEN))
        })
    })?;
    same("the count of hits on a file", cache::counters().hits - hits, 0)?;
    match link.pd.lend_mut(&mut map(READ_WRITE, MAP_SHARED)?, |_| Ok(())) {
        // Recent kernels let no device write to a disk file's pages.
        Err(Error::Unpinnable { .. }) => Ok(()),
        other => Ok(other?),
    }
}

pub fn signalled_monitor(scene: &Scene) -> Checked {
    extern "C" fn ignore(_: i32) {}
    let monitor = super::monitor()?;
    let (mut link, mut memory) = (scene.open()?, Pages::private(LEN)?);
    for_each("signal", [libc::SIGUSR1, libc::SIGPROF, libc::SIGCHLD], |signal| {
        link.lends_new_bytes(&mut memory, 1)?;
        // SAFETY: the handler does nothing, and an action of zeroes is valid: it restarts no call.
        let sent = unsafe {
            let action = libc::sigaction { sa_sigaction: ignore as *const () as usize, ..std::mem::zeroed() };
            libc::sigaction(signal, &action, null_mut());
            libc::syscall(libc::SYS_tgkill, std::process::id(), monitor, signal)
        };
        succeeds("tgkill", sent as isize)?;
        replace(&mut memory, PRIVATE)?;
        let hits = cache::counters().hits;
        (2..4).try_for_each(|seed| link.lends_new_bytes(&mut memory, seed))?;
        same("the count of hits", cache::counters().hits - hits, 1)
    })
}

pub fn closed_key(scene: &Scene) -> Checked {
    let Loopback { pd, near, .. } = &mut scene.open()?;
    let mut memory = Pages::private(LEN)?;
    let mut write = |remote: Remote, bytes: &[u8; 8], status| -> Checked {
        near.qp.post(Request::write(bytes, remote.slice(..8)?))?;
        near.sent(status).map(drop)
    };
    let old = pd.lend_mut(&mut memory, |loan| {
        let remote = loan.export(Access::WRITE)?;
        Ok(write(remote, b"accepted", Status::Success).map(|()| remote))
    })??;
    same_bytes("the buffer", &memory[..8], b"accepted")?;
    let written = fill(&mut memory, 1);
    pd.lend_mut(&mut memory, |loan| {
        loan.export(Access::WRITE)?;
        Ok(write(old, b"too late", Status::RemoteAccess))
    })??;
    same_bytes("the buffer", &memory, &written)
}
