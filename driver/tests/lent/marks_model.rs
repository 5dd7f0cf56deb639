//! A model of register, release, unmap, remap and fork, checked against the `dc` flags in smaps at every step.

use std::ops::Range;

use bareverbs::ProtectionDomain;
use bareverbs::fork::{self, Policy, Protection};
use bareverbs::raw::{MemoryKey, Rights};
use quickcheck::{Arbitrary, Gen};

use crate::support::{in_child, marks, page, rig};

const PAGES: usize = 16;
/// Cached registrations keep to slots of this many pages, so that a hit covers what was asked for and no more.
const SLOT: usize = 4;
/// Far from where the kernel puts mappings, so that nothing moves into the holes.
const ADDRESS: usize = 1 << 37;

#[derive(Clone, Debug)]
enum Step {
    Register(Range<usize>),
    RegisterCached(Range<usize>),
    Release(usize),
    Unmap(Range<usize>),
    Remap(Range<usize>, u8),
    Switch(Policy),
    Fork,
}

impl Arbitrary for Step {
    fn arbitrary(random: &mut Gen) -> Self {
        let mut pick = |below: usize| usize::from(u8::arbitrary(random)) % below;
        let start = pick(PAGES);
        let pages = start..PAGES.min(start + 1 + pick(5));
        match pick(16) {
            0..3 => Self::Register(pages),
            3..6 => Self::RegisterCached(start / SLOT * SLOT..(start / SLOT + 1) * SLOT),
            6..10 => Self::Release(pick(256)),
            10 => Self::Unmap(pages),
            11..14 => Self::Remap(pages, pick(256) as u8),
            14 => Self::Switch([Policy::Auto, Policy::Hide, Policy::Hide, Policy::Off][pick(4)]),
            _ => Self::Fork,
        }
    }
}

struct Model {
    /// What each mapped page is filled with.
    contents: [Option<u8>; PAGES],
    marked: [bool; PAGES],
    /// The pages that each registration would hide.
    live: Vec<(Range<usize>, MemoryKey)>,
    kernel_copies: bool,
}

fn place(pages: &Range<usize>) -> (*mut u8, usize) {
    ((ADDRESS + pages.start * page()) as *mut u8, pages.len() * page())
}

impl Model {
    fn take(&mut self, step: Step, domain: &ProtectionDomain) {
        let hiding = fork::policy() == Policy::Hide;
        match step.clone() {
            Step::Register(pages) | Step::RegisterCached(pages) => {
                let (start, len) = place(&pages);
                let (start, len, rights) = (start.wrapping_add(17), len - 40, Rights::LOCAL_WRITE);
                // SAFETY: no request names the memory, so the device does not miss what is unmapped.
                let key = unsafe {
                    match step {
                        Step::Register(_) => domain.register(start, len, rights),
                        _ => domain.register_cached(start, len, rights),
                    }
                };
                let whole = self.contents[pages.clone()].iter().all(Option::is_some);
                assert_eq!(key.is_ok(), whole, "{key:?}");
                // The first and the last are shared with other data.
                let pages = if self.kernel_copies { pages.start + 1..pages.end - 1 } else { pages };
                if hiding {
                    self.mark(&pages);
                }
                self.live.extend(key.ok().map(|key| (pages, key)));
            }
            Step::Release(which) if !self.live.is_empty() => {
                drop(self.live.swap_remove(which % self.live.len()))
            }
            Step::Release(_) => {}
            Step::Unmap(pages) => self.replace(pages, None),
            Step::Remap(pages, byte) => self.replace(pages, Some(byte)),
            Step::Switch(policy) => {
                fork::set_policy(policy).unwrap();
                if policy != Policy::Hide {
                    self.marked.fill(false);
                } else if !hiding {
                    let live: Vec<_> = self.live.iter().map(|(pages, _)| pages.clone()).collect();
                    live.iter().for_each(|pages| self.mark(pages));
                }
            }
            Step::Fork => assert!(in_child(|| self.child_sees_all_that_is_unmarked()), "in the child"),
        }
        for (index, marked) in self.marked.iter_mut().enumerate() {
            *marked &= self.live.iter().any(|(pages, _)| pages.contains(&index));
        }
    }

    fn mark(&mut self, pages: &Range<usize>) {
        pages.clone().for_each(|index| self.marked[index] = self.contents[index].is_some());
    }

    fn replace(&mut self, pages: Range<usize>, contents: Option<u8>) {
        let ((start, len), flags) = (place(&pages), libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: the addresses are this test's. They are free when `mmap` is given them as a hint.
        unsafe {
            assert_eq!(libc::munmap(start.cast(), len), 0);
            if let Some(byte) = contents {
                assert_eq!(
                    libc::mmap(start.cast(), len, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0),
                    start.cast()
                );
                start.write_bytes(byte, len);
            }
        }
        self.contents[pages.clone()].fill(contents);
        self.marked[pages].fill(false);
    }

    fn child_sees_all_that_is_unmarked(&self) -> bool {
        (0..PAGES).all(|index| {
            let (start, len) = place(&(index..index + 1));
            // SAFETY: `msync` succeeds only on what is mapped.
            let seen =
                unsafe { (libc::msync(start.cast(), len, libc::MS_ASYNC) == 0).then(|| *start.add(len - 1)) };
            seen == self.contents[index].filter(|_| !self.marked[index])
        })
    }
}

#[test]
fn the_marks_are_what_the_model_says() {
    let rig = rig();
    let mut marks_seen = 0;
    for seed in 0..12 {
        fork::assume_legacy_kernel(seed % 2 == 1);
        fork::set_policy(Policy::Auto).unwrap();
        let kernel_copies = fork::status().small_pages == Protection::KernelCopies;
        fork::set_policy([Policy::Hide, Policy::Hide, Policy::Auto][seed as usize % 3]).unwrap();
        let mut random = Gen::from_size_and_seed(100, seed);
        let mut model = Model { contents: [None; _], marked: [false; _], live: Vec::new(), kernel_copies };
        model.replace(0..PAGES, Some(1));
        println!("seed {seed}");
        for step in (0..100).map(|_| Step::arbitrary(&mut random)) {
            model.take(step.clone(), &rig.domain);
            assert_eq!(marks(ADDRESS as _, PAGES), model.marked, "seed {seed}, after {step:?}");
            marks_seen += usize::from(model.marked.contains(&true));
        }
        model.live.clear();
        assert_eq!(marks(ADDRESS as _, PAGES), [false; PAGES], "seed {seed}");
    }
    assert!(marks_seen > 100, "only {marks_seen} steps had a mark");
}
