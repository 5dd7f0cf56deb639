//! The command queue, and the mailboxes that carry what does not fit in its entries.

use crate::Iova;

constants! {
    /// The only value of [`CommandEntry::kind`].
    pub const ENTRY_KIND_PCIE: u8 = 7 => Linux "MLX5_PCI_CMD_XPORT";
    /// Bytes of input, and of output, that an entry holds itself.
    pub const INLINE_BYTES: usize = 16 => Linux "sizeof_field(struct mlx5_cmd_layout, in)";
    /// Bytes of data in a mailbox block.
    pub const BLOCK_DATA_BYTES: usize = 512 => Linux "MLX5_CMD_DATA_BLOCK_SIZE";
    /// Alignment of a mailbox block.
    pub const BLOCK_ALIGN: usize = 1024 => Linux "roundup_pow_of_two(sizeof(struct mlx5_cmd_prot_block))";
}

layout! {
    /// One slot of the command queue.
    pub struct CommandEntry[0x40] = Linux "mlx5_cmd_layout" {
        kind: u8 = 0x0, 8 as "type";
        input_length: u32 = 0x20, 32 as "inlen";
        input_mailbox: Iova = 0x40, 64 as "in_ptr";
        input_inline: [u8; 16] = 0x80, 128 as "in";
        output_inline: [u8; 16] = 0x100, 128 as "out";
        output_mailbox: Iova = 0x180, 64 as "out_ptr";
        output_length: u32 = 0x1c0, 32 as "outlen";
        token: u8 = 0x1e0, 8;
        signature: u8 = 0x1e8, 8 as "sig";
        status: DeliveryStatus = 0x1f8, 7 as "MLX5_GET(cmd_queue_entry, p, status)";
        /// Set while the entry is the device's.
        ownership: bool = 0x1ff, 1 as "p->status_own & CMD_OWNER_HW";
    }

    /// One link of a mailbox chain.
    pub struct MailboxBlock[0x240] = Linux "mlx5_cmd_prot_block" {
        data: [u8; 512] = 0x0, 4096;
        next: Iova = 0x1180, 64;
        block_num: u32 = 0x11c0, 32;
        token: u8 = 0x11e8, 8;
        ctrl_sig: u8 = 0x11f0, 8;
        sig: u8 = 0x11f8, 8;
    }
}

open_enum! {
    /// Whether firmware could read a command at all.
    pub enum DeliveryStatus(u8) = Unconfirmed "Linux's mlx5 cmd.c" {
        OK = 0x0,
        SIGNAT_ERR = 0x1,
        TOK_ERR = 0x2,
        BAD_BLK_NUM_ERR = 0x3,
        OUT_PTR_ALIGN_ERR = 0x4,
        IN_PTR_ALIGN_ERR = 0x5,
        FW_ERR = 0x6,
        IN_LENGTH_ERR = 0x7,
        OUT_LENGTH_ERR = 0x8,
        RES_FLD_NOT_CLR_ERR = 0x9,
        CMD_DESCR_ERR = 0x10,
    }
}
