//! Which pinned pages this kernel copies for a child.

#![expect(unsafe_code, reason = "system calls")]

use std::sync::atomic::{AtomicU8, Ordering};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::dma) struct Kernel(u8);

impl Kernel {
    pub(super) const COPIES_NOTHING: Self = Self(1);
    const COPIES_SMALL_PAGES: Self = Self(2);
    const COPIES_ALL: Self = Self(3);

    pub(super) fn running() -> Self {
        static KNOWN: AtomicU8 = AtomicU8::new(0);
        if KNOWN.load(Ordering::Relaxed) == 0 {
            // SAFETY: zeros are a valid `utsname`, which the call fills or leaves alone.
            let name = unsafe {
                let mut name: libc::utsname = std::mem::zeroed();
                libc::uname(&mut name);
                name
            };
            let release: String =
                name.release.iter().map(|&byte| char::from(byte.to_ne_bytes()[0])).collect();
            KNOWN.store(Self::of_release(&release).0, Ordering::Relaxed);
        }
        Self(KNOWN.load(Ordering::Relaxed))
    }

    /// An old version with a backport is taken for old, which is only slower.
    fn of_release(release: &str) -> Self {
        let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|part| part.parse::<u32>().ok());
        match numbers.next().flatten().zip(numbers.next().flatten()) {
            Some(version) if version >= (5, 12) => Self::COPIES_ALL,
            Some(version) if version >= (5, 9) => Self::COPIES_SMALL_PAGES,
            _ => Self::COPIES_NOTHING,
        }
    }

    pub(super) fn copies_small_pages(self) -> bool {
        self != Self::COPIES_NOTHING
    }

    pub(in crate::dma) fn copies_huge_pages(self) -> bool {
        self == Self::COPIES_ALL
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_doubtful_release_copies_nothing() {
        for (release, kernel) in [
            ("6.1.0-40-amd64", Kernel::COPIES_ALL),
            ("5.12\0\0", Kernel::COPIES_ALL),
            ("5.10.0-36-amd64", Kernel::COPIES_SMALL_PAGES),
            ("5.8.18", Kernel::COPIES_NOTHING),
            ("4.18.0-553.el8_10.x86_64", Kernel::COPIES_NOTHING),
            ("7", Kernel::COPIES_NOTHING),
            ("", Kernel::COPIES_NOTHING),
        ] {
            assert_eq!(Kernel::of_release(release), kernel, "{release}");
        }
    }
}
