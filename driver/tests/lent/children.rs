//! What a forked child has of the driver, and what it lacks.

use std::fs;

use bareverbs::fork::{self, Policy, Protection};
use bareverbs::{Error, cache};

use crate::support::{in_child, marks, next, open, page, rig};

fn descriptors() -> usize {
    fs::read_dir("/proc/self/fd").unwrap().count()
}

#[test]
fn a_child_closes_every_descriptor_of_the_driver() {
    let _rig = rig();
    // A process of its own starts with none.
    assert!(in_child(|| {
        let before = descriptors();
        let domain = open("");
        let _events = domain.device().events().unwrap();
        domain.lend(&[descriptors() as u8], |_| Ok(())).unwrap();
        descriptors() > before && in_child(|| descriptors() == before)
    }));
}

#[test]
fn a_fork_inside_a_loan_harms_neither_side() {
    let mut rig = rig();
    let mut memory = vec![0; 8];
    let outcome = rig.domain.lend_mut(&mut memory, |loan| {
        rig.bob.receive(loan.buffer()?)?;
        assert!(in_child(|| {
            let refused = |outcome| matches!(outcome, Err(Error::Inherited));
            refused(loan.buffer().map(drop))
                && refused(rig.domain.lend(b"x", |_| Ok(())))
                && cache::counters() == cache::Counters::default()
                && open("").lend(b"its own", |loan| loan.buffer().map(drop)).is_ok()
        }));
        rig.alice.send(b"parent's")?;
        next(&mut rig.bob).check()
    });
    assert_eq!((outcome.unwrap(), &memory[..]), ((), &b"parent's"[..]));
}

#[test]
fn lending_a_buffer_leaves_its_mark() {
    let rig = rig();
    fork::set_policy(Policy::Hide).unwrap();
    let buffer = rig.domain.buffer(page()).unwrap();
    rig.domain.lend(&buffer, |_| Ok(())).unwrap();
    assert_eq!(marks(buffer.as_ptr(), 1), [true]);
}

#[test]
fn the_status_follows_the_policy_and_the_kernel() {
    let _rig = rig();
    let _legacy = open(",legacy-kernel");
    for (policy, protection) in [
        (Policy::Auto, Protection::HiddenAtFork),
        (Policy::Hide, Protection::Hidden),
        (Policy::Off, Protection::None),
    ] {
        fork::set_policy(policy).unwrap();
        let status = fork::status();
        assert_eq!((status.policy, status.small_pages, status.huge_pages), (policy, protection, protection));
    }
}

#[test]
fn a_fork_does_not_warn_under_the_lock() {
    let _rig = rig();
    assert!(in_child(|| {
        // SAFETY: the call takes no pointer. Its signal ends a deadlock.
        unsafe { libc::alarm(30) };
        fork::assume_legacy_kernel(true);
        let memory = memmap2::MmapMut::map_anon(page()).unwrap();
        let domain = open("");
        let (locked, is_locked) = std::sync::mpsc::channel();
        let logger = std::thread::spawn(move || {
            let _stderr = std::io::stderr().lock();
            let me = std::process::id();
            locked.send(()).unwrap();
            // Until the other thread has forked.
            let children = format!("/proc/self/task/{me}/children");
            while fs::read(&children).is_ok_and(|children| children.is_empty()) {
                fork::status();
                std::thread::yield_now();
            }
        });
        is_locked.recv().unwrap();
        // Half a page earns the warning.
        domain.lend(&memory[..page() / 2], |_| Ok(in_child(|| true))).unwrap() && logger.join().is_ok()
    }));
}
