//! Moves whole vfio-user messages, and the descriptors that come with them, over a client's socket.

use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendFlags, recvmsg, send,
};

use super::protocol::{HEADER_LEN, Header, MAX_DESCRIPTORS, MAX_MESSAGE_LEN};

/// Why a conversation ended.
#[derive(Debug, thiserror::Error)]
pub(super) enum Ended {
    #[error("the client left")]
    Left,
    #[error("the server was told to stop")]
    Stopped,
    #[error("a message claims {0} bytes, and must have {HEADER_LEN} to {MAX_MESSAGE_LEN}")]
    BadLength(u32),
    #[error("a message came with more than {MAX_DESCRIPTORS} descriptors")]
    TooManyDescriptors,
    #[error(transparent)]
    Io(io::Error),
}

impl From<Errno> for Ended {
    fn from(errno: Errno) -> Self {
        match errno {
            Errno::PIPE | Errno::CONNRESET => Self::Left,
            _ => Self::Io(errno.into()),
        }
    }
}

pub(super) struct Message {
    pub header: Header,
    pub body: Vec<u8>,
    pub descriptors: Vec<OwnedFd>,
}

/// Sleeps until `socket` is ready for `events`, unless `stop` becomes readable.
pub(super) fn wait(socket: BorrowedFd, events: PollFlags, stop: BorrowedFd) -> Result<(), Ended> {
    let mut watched = [PollFd::new(&socket, events), PollFd::new(&stop, PollFlags::IN)];
    retry_on_intr(|| poll(&mut watched, None))?;
    if watched[1].revents().is_empty() { Ok(()) } else { Err(Ended::Stopped) }
}

pub(super) struct Channel<'a> {
    pub socket: OwnedFd,
    pub stop: BorrowedFd<'a>,
}

impl Channel<'_> {
    pub fn receive(&self) -> Result<Message, Ended> {
        let (mut header, mut descriptors) = ([0; HEADER_LEN], Vec::new());
        wait(self.socket.as_fd(), PollFlags::IN, self.stop)?;
        self.fill(&mut header, &mut descriptors)?;
        let header = Header::decode(header);
        let len = header.len as usize;
        if !(HEADER_LEN..=MAX_MESSAGE_LEN).contains(&len) {
            return Err(Ended::BadLength(header.len));
        }
        let mut body = vec![0; len - HEADER_LEN];
        self.fill(&mut body, &mut descriptors)?;
        Ok(Message { header, body, descriptors })
    }

    fn fill(&self, mut rest: &mut [u8], descriptors: &mut Vec<OwnedFd>) -> Result<(), Ended> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        while !rest.is_empty() {
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
            let received = match recvmsg(&self.socket, &mut [IoSliceMut::new(rest)], &mut control, flags) {
                Err(Errno::AGAIN) => {
                    wait(self.socket.as_fd(), PollFlags::IN, self.stop)?;
                    continue;
                }
                other => other?,
            };
            for message in control.drain() {
                if let RecvAncillaryMessage::ScmRights(rights) = message {
                    descriptors.extend(rights);
                }
            }
            if received.flags.contains(ReturnFlags::CTRUNC) || descriptors.len() > MAX_DESCRIPTORS {
                return Err(Ended::TooManyDescriptors);
            }
            if received.bytes == 0 {
                return Err(Ended::Left);
            }
            rest = &mut rest[received.bytes..];
        }
        Ok(())
    }

    pub fn send(&self, mut rest: &[u8]) -> Result<(), Ended> {
        while !rest.is_empty() {
            match send(&self.socket, rest, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
                Err(Errno::AGAIN) => wait(self.socket.as_fd(), PollFlags::OUT, self.stop)?,
                sent => rest = &rest[sent?..],
            }
        }
        Ok(())
    }
}
