//! Commands that start and stop the function, and lend it pages.

use super::CommandOut;

layout! {
    /// The first command.
    pub struct EnableHcaIn[0x10] = Ifc "enable_hca_in" {
        embedded_cpu_function: bool = 0x40, 1;
        function_id: u16 = 0x50, 16;
    }

    /// The answer to [`EnableHcaIn`], which is shorter than others.
    pub struct EnableHcaOut[0xc] = Ifc "enable_hca_out" {}

    /// The last command.
    pub struct DisableHcaIn[0x10] = Ifc "disable_hca_in" {
        embedded_cpu_function: bool = 0x40, 1;
        function_id: u16 = 0x50, 16;
    }

    /// The answer to [`DisableHcaIn`], which is shorter than others.
    pub struct DisableHcaOut[0xc] = Ifc "disable_hca_out" {}

    /// Asks which interface steps firmware has.
    pub struct QueryIssiIn[0x10] = Ifc "query_issi_in" {}

    /// The answer to [`QueryIssiIn`].
    pub struct QueryIssiOut[0x70] = Ifc "query_issi_out" {
        current_issi: u16 = 0x50, 16;
        supported_issi_dw0: u32 = 0x360, 32;
    }

    /// Chooses an interface step.
    pub struct SetIssiIn[0x10] = Ifc "set_issi_in" {
        current_issi: u16 = 0x50, 16;
    }

    /// Asks how many pages firmware wants; `op_mod` is a [`PageStage`].
    pub struct QueryPagesIn[0x10] = Ifc "query_pages_in" {
        op_mod: u16 = 0x30, 16;
        embedded_cpu_function: bool = 0x40, 1;
        function_id: u16 = 0x50, 16;
    }

    /// The answer to [`QueryPagesIn`].
    pub struct QueryPagesOut[0x10] = Ifc "query_pages_out" {
        embedded_cpu_function: bool = 0x40, 1;
        function_id: u16 = 0x50, 16;
        num_pages: i32 = 0x60, 32;
    }

    /// Gives the page addresses that follow, or asks for pages back; `op_mod` is a [`PageOperation`].
    pub struct ManagePagesIn[0x10] = Ifc "manage_pages_in" {
        op_mod: u16 = 0x30, 16;
        embedded_cpu_function: bool = 0x40, 1;
        function_id: u16 = 0x50, 16;
        input_num_entries: u32 = 0x60, 32;
    }

    /// The addresses of returned pages follow.
    pub struct ManagePagesOut[0x10] = Ifc "manage_pages_out" {
        output_num_entries: u32 = 0x40, 32;
    }

    /// Asks for a capability page; `op_mod` comes from [`CapType`](crate::caps::CapType).
    pub struct QueryHcaCapIn[0x10] = Ifc "query_hca_cap_in" {
        op_mod: u16 = 0x30, 16;
        other_function: bool = 0x40, 1;
        ec_vf_function: bool = 0x41, 1;
        function_id: u16 = 0x50, 16;
    }

    /// The capability page follows.
    pub struct QueryHcaCapOut[0x10] = Ifc "query_hca_cap_out" truncated {}

    /// Sets the capability page that follows.
    pub struct SetHcaCapIn[0x10] = Ifc "set_hca_cap_in" truncated {
        op_mod: u16 = 0x30, 16;
        other_function: bool = 0x40, 1;
        ec_vf_function: bool = 0x41, 1;
        function_id: u16 = 0x50, 16;
    }

    /// Makes the function ready for objects.
    pub struct InitHcaIn[0x20] = Ifc "init_hca_in" {
        sw_vhca_id: u16 = 0x62, 14;
        sw_owner_id: [u8; 16] = 0x80, 128;
    }

    /// Undoes [`InitHcaIn`].
    pub struct TeardownHcaIn[0x10] = Ifc "teardown_hca_in" {
        profile: u16 = 0x50, 16;
    }

    /// The answer to [`TeardownHcaIn`].
    pub struct TeardownHcaOut[0x10] = Ifc "teardown_hca_out" {
        state: bool = 0x7f, 1;
    }

    /// Asks who made the card.
    pub struct QueryAdapterIn[0x10] = Ifc "query_adapter_in" {}

    /// The answer to [`QueryAdapterIn`].
    pub struct QueryAdapterOut[0x110] = Ifc "query_adapter_out" {
        ieee_vendor_id: u32 = 0x148, 24 as "query_adapter_struct.ieee_vendor_id";
        vsd_vendor_id: u16 = 0x170, 16 as "query_adapter_struct.vsd_vendor_id";
        /// The board's name, padded with zeroes.
        psid: [u8; 16] = 0x800, 128 as "query_adapter_struct.vsd_contd_psid";
    }

    /// Does nothing.
    pub struct NopIn[0x10] = Ifc "nop_in" {}
}

commands! {
    ENABLE_HCA: EnableHcaIn => EnableHcaOut,
    DISABLE_HCA: DisableHcaIn => DisableHcaOut,
    QUERY_ISSI: QueryIssiIn => QueryIssiOut,
    SET_ISSI: SetIssiIn => CommandOut,
    QUERY_PAGES: QueryPagesIn => QueryPagesOut,
    MANAGE_PAGES: ManagePagesIn => ManagePagesOut,
    QUERY_HCA_CAP: QueryHcaCapIn => QueryHcaCapOut,
    SET_HCA_CAP: SetHcaCapIn => CommandOut,
    INIT_HCA: InitHcaIn => CommandOut,
    TEARDOWN_HCA: TeardownHcaIn => TeardownHcaOut,
    QUERY_ADAPTER: QueryAdapterIn => QueryAdapterOut,
    NOP: NopIn => CommandOut,
}

open_enum! {
    /// Which pages [`QueryPagesIn`] asks about.
    pub enum PageStage(u16) = "MLX5_QUERY_PAGES_IN_OP_MOD_" {
        BOOT = 1 as "BOOT_PAGES",
        INIT = 2 as "INIT_PAGES",
        REGULAR = 3 as "REGULAR_PAGES",
    }

    /// What [`ManagePagesIn`] does.
    pub enum PageOperation(u16) = "MLX5_MANAGE_PAGES_IN_OP_MOD_" {
        CANNOT_GIVE = 0 as "ALLOCATION_FAIL",
        GIVE = 1 as "ALLOCATION_SUCCESS",
        TAKE = 2 as "HCA_RETURN_PAGES",
    }
}
