//! Doorbells: the registers of a user access region (UAR), and the records in host memory that go with them.
//!
//! A UAR's offset in BAR0 is its index times the UAR page size.

/// Register that takes [`cq_arm_word`] and then the CQ's number, in one 64-bit store.
pub const CQ_DOORBELL: u64 = 0x20;
/// Register that takes [`eq_update_word`] and arms the EQ.
pub const EQ_DOORBELL_ARM: u64 = 0x40;
/// Register that takes [`eq_update_word`] and leaves the EQ's arming alone.
pub const EQ_DOORBELL_UPDATE: u64 = 0x48;
/// Register that takes the first 8 bytes of the last WQE posted, in one 64-bit store.
pub const SEND_DOORBELL: u64 = 0x800;

/// In a queue pair's or shared receive queue's record: receive WQEs posted, modulo 2^16.
pub const RECORD_RECEIVE: usize = 0;
/// In a queue pair's record: 64-byte send blocks posted, modulo 2^16.
pub const RECORD_SEND: usize = 4;
/// In a CQ's record: entries consumed, modulo 2^24.
pub const RECORD_CQ_CONSUMER: usize = 0;
/// In a CQ's record: the last [`cq_arm_word`].
pub const RECORD_CQ_ARM: usize = 4;

/// CQ and EQ indices wrap at 24 bits.
pub const INDEX_MASK: u32 = 0xff_ffff;
/// In [`cq_arm_word`]: only solicited and failed completions raise the event.
pub const CQ_ARM_SOLICITED: u32 = 1 << 24;

/// Asks for one completion event. `sequence` counts the events that the CQ has raised.
#[inline]
pub const fn cq_arm_word(sequence: u32, solicited_only: bool, consumer: u32) -> u32 {
    (sequence & 3) << 28 | if solicited_only { CQ_ARM_SOLICITED } else { 0 } | consumer & INDEX_MASK
}

/// Tells the device how far an EQ has been read.
#[inline]
pub const fn eq_update_word(eqn: u8, consumer: u32) -> u32 {
    (eqn as u32) << 24 | consumer & INDEX_MASK
}
