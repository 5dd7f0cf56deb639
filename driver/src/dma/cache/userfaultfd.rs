//! The kernel's userfaultfd, used only to hear of unmaps.
//!
//! Ranges are registered for write protection and nothing is protected, so no access ever faults.

#![expect(unsafe_code, reason = "system calls")]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

use linux_raw_sys::general::{
    _UFFDIO_CONTINUE, UFFD_API, UFFD_EVENT_REMAP, UFFD_FEATURE_EVENT_REMAP, UFFD_FEATURE_EVENT_REMOVE,
    UFFD_FEATURE_EVENT_UNMAP, UFFD_USER_MODE_ONLY, UFFDIO, UFFDIO_REGISTER_MODE_WP, USERFAULTFD_IOC,
    uffd_msg, uffdio_api, uffdio_continue, uffdio_range, uffdio_register, uffdio_zeropage,
};
use linux_raw_sys::ioctl::{UFFDIO_API, UFFDIO_REGISTER, UFFDIO_UNREGISTER, UFFDIO_ZEROPAGE};

use crate::sys::memory::check;

const UFFDIO_CONTINUE: u32 = libc::_IOWR::<uffdio_continue>(UFFDIO, _UFFDIO_CONTINUE) as u32;
const FLAGS: libc::c_int = libc::O_CLOEXEC | libc::O_NONBLOCK;

pub(super) struct Userfaultfd(OwnedFd);

impl Userfaultfd {
    /// Tries each way that a kernel may allow. The error is the system call's.
    pub(super) fn open() -> io::Result<Self> {
        // SAFETY: the call takes no pointer.
        let call =
            |flags: libc::c_int| check(unsafe { libc::syscall(libc::SYS_userfaultfd, flags) } as libc::c_int);
        let descriptor =
            call(FLAGS | UFFD_USER_MODE_ONLY as libc::c_int).or_else(|_| call(FLAGS)).or_else(|error| {
                // An emulator that lacks the call, as valgrind does, would not run the monitor during an unmap.
                if error.raw_os_error() == Some(libc::ENOSYS) {
                    Err(error)
                } else {
                    through_device().or(Err(error))
                }
            })?;
        // SAFETY: the descriptor is new.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(descriptor) }))
    }

    pub(super) fn ask_for_events(&self) -> io::Result<()> {
        let features = UFFD_FEATURE_EVENT_UNMAP | UFFD_FEATURE_EVENT_REMOVE | UFFD_FEATURE_EVENT_REMAP;
        self.control(UFFDIO_API, uffdio_api { api: UFFD_API.into(), features: features.into(), ioctls: 0 })
    }

    pub(super) fn register(&self, pages: &Range<usize>) -> io::Result<()> {
        let mode = UFFDIO_REGISTER_MODE_WP.into();
        self.control(UFFDIO_REGISTER, uffdio_register { range: range(pages), mode, ioctls: 0 })
    }

    pub(super) fn unregister(&self, pages: &Range<usize>) -> io::Result<()> {
        self.control(UFFDIO_UNREGISTER, range(pages))
    }

    /// Asks for something that private memory never grants, from Linux 5.13 on. It fails with EAGAIN from the start of
    /// any watched unmap until its event has been read, and with ENOENT unless the pages lie in one watched mapping.
    pub(super) fn sound_out(&self, pages: &Range<usize>) -> io::Result<()> {
        unless_merely_refused(
            self.control(UFFDIO_CONTINUE, uffdio_continue { range: range(pages), mode: 0, mapped: 0 }),
        )
    }

    /// The same for older kernels, by asking for the zero page. Up to the first page that is present, the kernel maps
    /// it, which the program cannot see. UFFDIO_WRITEPROTECT will not do: it makes the pages read-only, and before Linux
    /// 5.19 the next write then parts the process from the pinned ones.
    pub(super) fn sound_out_by_zero_page(&self, pages: &Range<usize>) -> io::Result<()> {
        unless_merely_refused(
            self.control(UFFDIO_ZEROPAGE, uffdio_zeropage { range: range(pages), mode: 0, zeropage: 0 }),
        )
    }

    fn control<T>(&self, request: u32, mut argument: T) -> io::Result<()> {
        // SAFETY: each caller pairs a request with its structure, and none of them changes memory.
        check(unsafe { libc::ioctl(self.as_raw_fd(), request as libc::Ioctl, &mut argument) }).map(drop)
    }

    /// Sleeps until there may be an event.
    pub(super) fn wait(&self) {
        let mut descriptor = libc::pollfd { fd: self.as_raw_fd(), events: libc::POLLIN, revents: 0 };
        // SAFETY: the pointer is to one pollfd, which outlives the call. The read that follows reports any failure.
        unsafe { libc::poll(&mut descriptor, 1, -1) };
    }

    /// The pages of the next event. Reading it lets the call that caused it return.
    pub(super) fn read(&self) -> io::Result<Range<usize>> {
        // SAFETY: the message is all integers, so zeros are valid and so is any member of its union. The kernel
        // writes no more than its size.
        unsafe {
            let mut message: uffd_msg = std::mem::zeroed();
            if check(
                libc::read(self.as_raw_fd(), (&raw mut message).cast(), size_of::<uffd_msg>()) as libc::c_int
            )? == 0
            {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            let (moved, removed) = (message.arg.remap, message.arg.remove);
            Ok(if u32::from(message.event) == UFFD_EVENT_REMAP {
                moved.from as usize..moved.from.saturating_add(moved.len) as usize
            } else {
                removed.start as usize..removed.end as usize
            })
        }
    }

    /// Lets go of every range, so that no unmap waits for a reader. The descriptor's number stays taken.
    pub(super) fn abandon(&self) {
        // SAFETY: the calls take no pointer, and replace only what this value owns.
        unsafe {
            let stand_in = libc::eventfd(0, FLAGS);
            libc::dup3(stand_in, self.as_raw_fd(), libc::O_CLOEXEC);
            libc::close(stand_in);
        }
    }
}

impl AsRawFd for Userfaultfd {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

fn unless_merely_refused(outcome: io::Result<()>) -> io::Result<()> {
    match outcome {
        Err(error) if matches!(error.raw_os_error(), Some(libc::EINVAL | libc::EFAULT | libc::EEXIST)) => {
            Ok(())
        }
        outcome => outcome,
    }
}

fn through_device() -> io::Result<RawFd> {
    let device = File::options().read(true).write(true).open("/dev/userfaultfd")?;
    // SAFETY: the request takes no pointer.
    check(unsafe { libc::ioctl(device.as_raw_fd(), libc::_IO(USERFAULTFD_IOC, 0), FLAGS) })
}

fn range(pages: &Range<usize>) -> uffdio_range {
    uffdio_range { start: pages.start as u64, len: pages.len() as u64 }
}

#[cfg(test)]
mod tests {
    use memmap2::MmapMut;

    use super::*;
    use crate::sys::host_page_size;

    #[test]
    fn an_unmap_shows_until_its_event_is_read() {
        let [stays, goes] = [(); 2].map(|()| MmapMut::map_anon(host_page_size()).unwrap());
        let [kept, gone] =
            [&stays, &goes].map(|page| page.as_ptr().addr()..page.as_ptr().addr() + page.len());
        let watching = Userfaultfd::open().and_then(|source| {
            source.ask_for_events()?;
            source.register(&kept)?;
            source.register(&gone).map(|()| source)
        });
        let Ok(source) = watching else { return eprintln!("not run: it needs userfaultfd") };
        let unmapper = std::thread::spawn(|| drop(goes));
        source.wait();
        let (during, event) = (source.sound_out_by_zero_page(&kept), source.read());
        unmapper.join().unwrap();
        let after = source.sound_out_by_zero_page(&kept);
        source.unregister(&kept).unwrap();
        assert_eq!((during.unwrap_err().kind(), event.unwrap()), (io::ErrorKind::WouldBlock, gone));
        after.unwrap();
        assert_eq!(source.sound_out_by_zero_page(&kept).unwrap_err().kind(), io::ErrorKind::NotFound);
    }
}
