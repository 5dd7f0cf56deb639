//! The initialisation segment: the registers at the start of BAR0. All are big-endian.

constants! {
    /// The command interface revision of every mlx5 device.
    pub const INTERFACE_REVISION: u16 = 5 => Unconfirmed "Linux's mlx5 cmd.c";

    /// Offset of the firmware revision; see [`InitSegment`].
    pub const FW_REV: u64 = 0x00 => Linux "offsetof(struct mlx5_init_seg, fw_rev)";
    /// Offset of the interface revision; see [`InitSegment`].
    pub const CMDIF_REV_FW_SUB: u64 = 0x04 => Linux "offsetof(struct mlx5_init_seg, cmdif_rev_fw_sub)";
    /// Offset of the high half of the command queue's address, which is written first.
    pub const CMDQ_ADDR_H: u64 = 0x10 => Linux "offsetof(struct mlx5_init_seg, cmdq_addr_h)";
    /// Offset of the low half of the command queue's address, and of the queue's geometry.
    pub const CMDQ_ADDR_L_SZ: u64 = 0x14 => Linux "offsetof(struct mlx5_init_seg, cmdq_addr_l_sz)";
    /// Offset of the command doorbell: one bit for each slot.
    pub const CMD_DBELL: u64 = 0x18 => Linux "offsetof(struct mlx5_init_seg, cmd_dbell)";
    /// Offset of the word that holds [`INITIALIZING_BIT`].
    pub const INITIALIZING: u64 = 0x1fc => Linux "offsetof(struct mlx5_init_seg, initializing)";
    /// Set until firmware can take commands.
    pub const INITIALIZING_BIT: u32 = 1 << 31
        => Linux "__mlx5_dw_mask(initial_seg, initializing) & 0xffffffff";
    /// Offset of the [`HealthBuffer`].
    pub const HEALTH: u64 = 0x200 => Linux "offsetof(struct mlx5_init_seg, health)";
    /// [`HealthBuffer::rfr_severity`]: only a reset will bring firmware back.
    pub const RESET_REQUIRED: u8 = 0x80 => Linux "1 << MLX5_RFR_BIT_OFFSET";
    /// Offset of the high half of the device clock.
    pub const INTERNAL_TIMER_H: u64 = 0x1000 => Linux "offsetof(struct mlx5_init_seg, internal_timer_h)";
    /// Offset of the low half of the device clock.
    pub const INTERNAL_TIMER_L: u64 = 0x1004 => Linux "offsetof(struct mlx5_init_seg, internal_timer_l)";
    /// Offset of the counter that healthy firmware keeps moving.
    pub const HEALTH_COUNTER: u64 = 0x1010 => Linux "offsetof(struct mlx5_init_seg, health_counter)";
    /// Offset of the real-time clock's seconds.
    pub const REAL_TIME_H: u64 = 0x1040 => Linux "offsetof(struct mlx5_init_seg, real_time_h)";
    /// Offset of the real-time clock's nanoseconds.
    pub const REAL_TIME_L: u64 = 0x1044 => Linux "offsetof(struct mlx5_init_seg, real_time_l)";
}

layout! {
    /// The segment's first words.
    pub struct InitSegment[0x1c] = Ifc "initial_seg" truncated {
        fw_rev_minor: u16 = 0x0, 16;
        fw_rev_major: u16 = 0x10, 16;
        cmd_interface_rev: u16 = 0x20, 16;
        fw_rev_subminor: u16 = 0x30, 16;
        cmdq_phy_addr_63_32: u32 = 0x80, 32;
        cmdq_phy_addr_31_12: u32 = 0xa0, 20;
        nic_interface: NicInterface = 0xb6, 2;
        log_cmdq_size: u8 = 0xb8, 4;
        log_cmdq_stride: u8 = 0xbc, 4;
        command_doorbell_vector: u32 = 0xc0, 32;
    }

    /// What firmware reports when it fails. A zero syndrome means healthy.
    pub struct HealthBuffer[0x40] = Linux "health_buffer" {
        assert_exit_ptr: u32 = 0x100, 32;
        assert_callra: u32 = 0x120, 32;
        fw_ver: u32 = 0x180, 32;
        hw_id: u32 = 0x1a0, 32;
        rfr_severity: u8 = 0x1c0, 8;
        irisc_index: u8 = 0x1e0, 8;
        synd: HealthSyndrome = 0x1e8, 8;
        ext_synd: u16 = 0x1f0, 16;
    }
}

open_enum! {
    /// Whether a driver has the function.
    pub enum NicInterface(u8) = "MLX5_INITIAL_SEG_NIC_INTERFACE_" {
        FULL_DRIVER = 0,
        DISABLED = 1,
        NO_DRAM_NIC = 2,
    }

    /// Why firmware failed.
    pub enum HealthSyndrome(u8) = "MLX5_INITIAL_SEG_HEALTH_SYNDROME_" {
        FW_INTERNAL_ERR = 0x1,
        DEAD_IRISC = 0x7,
        HW_FATAL_ERR = 0x8,
        FW_CRC_ERR = 0x9,
        ICM_FETCH_PCI_ERR = 0xa,
        ICM_PAGE_ERR = 0xb,
        ASYNCHRONOUS_EQ_BUF_OVERRUN = 0xc,
        EQ_IN_ERR = 0xd,
        EQ_INV = 0xe,
        FFSER_ERR = 0xf,
        HIGH_TEMP_ERR = 0x10,
        ICM_PCI_POISONED_ERR = 0x12,
    }
}
