//! The fuzz targets. Each reads its input as a list of steps: things that a driver or a peer would rightly do to a
//! live, connected function, with damage. So even random bytes get past the outer checks.

mod card;
mod commands;
mod completions;
mod ethernet;
mod exchange;
mod faults;
mod frames;
mod handshakes;
mod input;
mod keys;
mod link;
mod memory;
mod mirror;
mod neighbours;
mod ring;
mod vfio_user;
mod work;
mod wqes;

use self::input::Input;

bitflags::bitflags! {
    /// What an input got done, in spite of its damage.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Reached: u32 {
        /// Any work completed well.
        const WORK = 1;
        /// A UMR bound the window.
        const WINDOW_BIND = 1 << 1;
        /// A remote access went through it.
        const WINDOW_ACCESS = 1 << 2;
        /// A send invalidated it.
        const INVALIDATION = 1 << 3;
        /// A UMR changed an ordinary key.
        const KEY_CHANGE = 1 << 4;
        /// Work completed into a ring that a resize brought.
        const RESIZE = 1 << 5;
        /// An XRC target answered a request.
        const XRC = 1 << 6;
        /// A UDP link still carried a message after bad datagrams.
        const UDP_LINK = 1 << 7;
        /// So did one over a Unix socket.
        const UNIX_LINK = 1 << 8;
        /// A fault file was refused.
        const PLAN_REFUSED = 1 << 9;
        /// A fault file was read, and one of its rules fired.
        const RULE_FIRED = 1 << 10;
        /// A UMR registered pages.
        const REGISTRATION = 1 << 11;
        /// A remote access went through them.
        const PAGE_ACCESS = 1 << 12;
        /// A UMR fetched its list.
        const FETCHED_LIST = 1 << 13;
        /// A send queue cut a message into several frames.
        const SEGMENTATION = 1 << 14;
        /// Flow tables and a hash led a frame to a receive queue.
        const RSS = 1 << 15;
        /// A datagram reached a member of its group.
        const MULTICAST = 1 << 16;
        /// An Ethernet command succeeded although it had been changed.
        const CHANGED_COMMAND = 1 << 17;
        /// A damaged ICMPv6 message passed its checksum, and was understood.
        const CHANGED_DISCOVERY = 1 << 24;
    }
}

/// One way in for bad input.
#[derive(Clone, Copy)]
pub struct Target(fn(&mut Input) -> Reached);

impl Target {
    /// Runs one input, and says how far it got. It panics at a bug.
    pub fn run(self, input: &[u8]) -> Reached {
        self.0(&mut Input::new(input))
    }
}

/// The target of this name.
pub fn find(name: &str) -> Option<Target> {
    Some(Target(match name {
        "frames" => frames::run,
        "wqes" => wqes::run,
        "commands" => commands::run,
        "ethernet" => ethernet::run,
        "handshakes" => handshakes::run,
        "neighbours" => neighbours::run,
        "ring" => ring::run,
        "exchange" => |input| if exchange::run(input) > 0 { Reached::WORK } else { Reached::empty() },
        "link" => link::run,
        "faults" => faults::run,
        "vfio_user" => vfio_user::run,
        _ => return None,
    }))
}
