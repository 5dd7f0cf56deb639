//! The model goes on answering while a large range is registered, deregistered, or forked with.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use bareverbs::raw::{MemoryKey, Rights};
use bareverbs::{Access, ProtectionDomain};
use memmap2::{Advice, MmapMut};

use crate::support::{in_child, next, open, rig};

const LARGE: usize = 256 << 20;
/// A busy machine can stall any one attempt. A lock stalls them all.
const ATTEMPTS: usize = 10;

fn register(domain: &ProtectionDomain, memory: &mut MmapMut) -> MemoryKey {
    // Huge pages would leave too little to do.
    _ = memory.advise(Advice::NoHugePage);
    // SAFETY: no request names the key.
    unsafe { domain.register(memory.as_mut_ptr(), memory.len(), Rights::LOCAL_WRITE) }.unwrap()
}

/// Whether writes to `domain` completed all through `work`, with no gap of half its length.
fn answers_during(domain: &ProtectionDomain, work: impl FnOnce()) -> bool {
    let (mut near, _far) = domain.loopback().unwrap();
    let region = domain.adopt_region(vec![0u8; 64]).unwrap();
    let (export, done) = (region.export(.., Access::WRITE).unwrap(), AtomicBool::new(false));
    let remote = export.remote();
    let (span, mut answers) = std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            let answer = || {
                // As the model does for a new peer's ring.
                drop(MmapMut::map_anon(1).unwrap());
                near.write(b"hello", remote).unwrap();
                next(&mut near).check().unwrap();
                Instant::now()
            };
            std::iter::repeat_with(answer).take_while(|_| !done.load(Relaxed)).collect::<Vec<_>>()
        });
        let start = Instant::now();
        work();
        let span = start..=Instant::now();
        done.store(true, Relaxed);
        (span, writer.join().unwrap())
    });
    answers.retain(|time| span.contains(time));
    let times = [&[*span.start()], &answers[..], &[*span.end()]].concat();
    let (longest, whole) =
        (times.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap(), *span.end() - *span.start());
    eprintln!("the longest gap was {longest:?} of {whole:?}");
    longest < (whole / 2).max(Duration::from_millis(20))
}

#[test]
fn writes_are_answered_during_a_large_registration() {
    let _rig = rig();
    for options in ["", ",delay=10us"] {
        let domain = open(options);
        let attempt = |_| {
            let mut memory = MmapMut::map_anon(LARGE).unwrap();
            answers_during(&domain, || drop(register(&domain, &mut memory)))
        };
        assert!((0..ATTEMPTS).any(attempt), "sim{options}");
    }
}

#[test]
fn writes_are_answered_during_a_fork_with_much_registered() {
    let _rig = rig();
    // Both are above the 64 MiB that nicsim leaves pinned in a fork, and that the kernel copies while all threads wait.
    for (options, len) in [(",delay=10us", LARGE), (",delay=10us,legacy-kernel", 80 << 20)] {
        let (domain, mut memory) = (open(options), MmapMut::map_anon(len).unwrap());
        // The policy would hide the pages from a legacy kernel, and leave it nothing to take.
        bareverbs::fork::set_policy(bareverbs::fork::Policy::Off).unwrap();
        let _key = register(&domain, &mut memory);
        let attempt = |_| answers_during(&domain, || assert!(in_child(|| true)));
        assert!((0..ATTEMPTS).any(attempt), "sim{options}");
    }
}

#[test]
fn a_large_pin_outlasts_a_fork() {
    let _rig = rig();
    let (domain, mut memory) = (open(",delay=10us"), MmapMut::map_anon(LARGE / 2).unwrap());
    let pinned = || {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        status.lines().find(|line| line.starts_with("VmPin:")).map(str::to_owned)
    };
    let (mut near, _far) = domain.loopback().unwrap();
    let lent = domain.lend_mut(&mut memory, |loan| {
        let (remote, before) = (loan.slice(loan.len() - 4..)?.export(Access::WRITE)?, pinned());
        assert!(in_child(|| true));
        assert_eq!(pinned(), before);
        loan.write(loan.len() - 4, b"ours")?;
        near.write(b"peer", remote)?;
        next(&mut near).check()
    });
    lent.unwrap();
    assert!(memory.ends_with(b"peer"));
}
