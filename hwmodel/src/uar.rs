//! Doorbells: the registers of a user access region (UAR), and the records in host memory that go with them.
//!
//! A UAR's offset in BAR0 is its index times the UAR page size.

constants! {
    /// Register that takes [`cq_arm_word`] and then the CQ's number, in one 64-bit store.
    pub const CQ_DOORBELL: u64 = 0x20 => Linux "MLX5_CQ_DOORBELL";
    /// Register that takes [`eq_update_word`] and arms the EQ.
    pub const EQ_DOORBELL_ARM: u64 = 0x40 => Unconfirmed "Linux's mlx5 eq.c";
    /// Register that takes [`eq_update_word`] and leaves the EQ's arming alone.
    pub const EQ_DOORBELL_UPDATE: u64 = 0x48 => Unconfirmed "Linux's mlx5 eq.c";
    /// Register that takes the first 8 bytes of the last WQE posted, in one 64-bit store.
    pub const SEND_DOORBELL: u64 = 0x800 => Linux "MLX5_BF_OFFSET";

    /// In a queue pair's or shared receive queue's record: receive WQEs posted, modulo 2^16.
    pub const RECORD_RECEIVE: usize = 0 => Linux "MLX5_RCV_DBR * sizeof(__be32)";
    /// In a queue pair's record: 64-byte send blocks posted, modulo 2^16.
    pub const RECORD_SEND: usize = 4 => Linux "MLX5_SND_DBR * sizeof(__be32)";
    /// In a CQ's record: entries consumed, modulo 2^24.
    pub const RECORD_CQ_CONSUMER: usize = 0 => Unconfirmed "Linux's mlx5 cq.c";
    /// In a CQ's record: the last [`cq_arm_word`].
    pub const RECORD_CQ_ARM: usize = 4 => Unconfirmed "Linux's mlx5 cq.c";

    /// CQ and EQ indices wrap at 24 bits.
    pub const INDEX_MASK: u32 = 0xff_ffff => Linux "cq_arm_word(0, MLX5_CQ_DB_REQ_NOT, ~0)";
    /// In [`cq_arm_word`]: only solicited and failed completions raise the event.
    pub const CQ_ARM_SOLICITED: u32 = 1 << 24 => Linux "MLX5_CQ_DB_REQ_NOT_SOL";
}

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
