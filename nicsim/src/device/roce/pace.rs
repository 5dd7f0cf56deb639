//! How far a requester may get ahead of its peer, and which packets ask for an acknowledgement.

use hwmodel::wqe::CTRL_CQ_UPDATE;

/// Packets that may be unacknowledged. It bounds what one loss makes the requester send again.
const WINDOW: u32 = 1024;
/// An acknowledgement is asked for at least this often, in packets.
const ACK_INTERVAL: u32 = 128;
/// With a timeout shorter than this, in nanoseconds, a responder's unprompted acknowledgement may come too late.
const SHORT_TIMEOUT: u64 = 16_000_000;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Pace {
    pub(super) window: u32,
    /// For a message's last packet, and for its others.
    pub(super) last: AckRule,
    pub(super) other: AckRule,
}

/// A packet asks for an acknowledgement if its WQE has one of these flags, or if so many before it have not.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct AckRule {
    pub(super) flags: u8,
    pub(super) interval: u64,
}

impl Pace {
    pub(super) const UNRELIABLE: Self = {
        let never = AckRule { flags: 0, interval: u64::MAX };
        Self { window: u32::MAX, last: never, other: never }
    };

    #[inline(always)]
    fn new(window: u32, ack_interval: u32, acks_every_message: bool) -> Self {
        let interval = ack_interval.into();
        let last = AckRule { flags: CTRL_CQ_UPDATE, interval: if acks_every_message { 0 } else { interval } };
        Self { window, last, other: AckRule { flags: 0, interval } }
    }

    /// The timeout is in nanoseconds.
    pub(super) fn within_fabric(timeout: Option<u64>) -> Self {
        Self::new(WINDOW, ACK_INTERVAL, timeout.is_some_and(|nanos| nanos < SHORT_TIMEOUT))
    }

    /// For a port that has a [window](crate::Port::window).
    #[inline(always)]
    pub(super) fn external(window: u32) -> Self {
        Self::new(window, window / 4, true)
    }

    #[inline(always)]
    pub(super) fn retrying(external: Option<u32>) -> Self {
        Self::new(external.unwrap_or(WINDOW), 0, true)
    }
}
