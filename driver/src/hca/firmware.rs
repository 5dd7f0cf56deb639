//! The commands that start firmware, and those that stop it again.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use hwmodel::cmd::{
    DisableHcaIn, EnableHcaIn, InitHcaIn, PageStage, QueryIssiIn, RegisterId, SetIssiIn, TeardownHcaIn,
};
use hwmodel::init_seg::{self, InitSegment};

use super::caps::Capabilities;
use super::command::CommandQueue;
use super::function::{FirmwareVersion, Function};
use super::pages::FirmwarePages;
use crate::error::{DeviceFailure, Error, Result};

/// The step of the command interface that this driver speaks.
const ISSI: u16 = 1;
/// The contents of the register HOST_ENDIANNESS.
const HOST_ENDIANNESS: [u8; 16] = (if cfg!(target_endian = "big") { 0x80_u128 } else { 0 }).to_le_bytes();

/// Firmware that has been given a command queue. The drop undoes as much of the start as was done.
pub(super) struct Firmware {
    commands: Arc<CommandQueue>,
    pages: Arc<FirmwarePages>,
    version: FirmwareVersion,
    stage: BootStage,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum BootStage {
    Listening,
    Enabled,
    Initialised,
}

impl Firmware {
    pub(super) fn boot(function: Arc<Function>) -> Result<(Self, Capabilities)> {
        function.await_firmware()?;
        let segment: InitSegment = function.read(init_seg::FW_REV);
        let commands = CommandQueue::install(function, &segment)?;
        let pages = FirmwarePages::new(commands.clone());
        let mut firmware =
            Self { commands, pages, version: FirmwareVersion::new(&segment), stage: BootStage::Listening };
        let capabilities = firmware.initialise()?;
        tracing::debug!(model = firmware.commands.function().model().name(), version = %firmware.version, "started");
        Ok((firmware, capabilities))
    }

    fn initialise(&mut self) -> Result<Capabilities> {
        let commands = &*self.commands;
        commands.function().await_firmware()?;
        commands.execute(&EnableHcaIn::new())?;
        commands.function().set_enabled(true);
        self.stage = BootStage::Enabled;

        if commands.execute(&QueryIssiIn::new())?.supported_issi_dw0() & 1 << ISSI == 0 {
            return Err(Error::Unsupported { reason: format!("its firmware lacks ISSI {ISSI}; update it") });
        }
        commands.execute(SetIssiIn::new().set_current_issi(ISSI))?;
        self.pages.satisfy(PageStage::BOOT)?;
        if !commands.function().model().is_virtual() {
            commands.write_register(RegisterId::HOST_ENDIANNESS, &HOST_ENDIANNESS)?;
        }
        let general = Capabilities::negotiate(commands)?;
        self.pages.satisfy(PageStage::INIT)?;

        let mut init = InitHcaIn::new();
        if general.sw_owner_id() {
            // Firmware takes functions with one id for ports of one owner.
            let random = |salt: u8| u128::from(RandomState::new().hash_one((salt, std::process::id())));
            init.set_sw_owner_id((random(0) << 64 | random(1)).to_be_bytes());
        }
        commands.execute(&init)?;
        self.stage = BootStage::Initialised;
        Capabilities::query(commands)
    }

    #[inline]
    pub(super) fn commands(&self) -> &Arc<CommandQueue> {
        &self.commands
    }

    pub(super) fn pages(&self) -> &Arc<FirmwarePages> {
        &self.pages
    }

    pub(super) fn version(&self) -> FirmwareVersion {
        self.version
    }

    fn shut_down(&self) -> Result<()> {
        if self.stage == BootStage::Initialised {
            self.commands.execute(&TeardownHcaIn::new())?;
        }
        if self.stage >= BootStage::Enabled {
            self.pages.reclaim_all()?;
            self.commands.function().set_enabled(false);
            self.commands.execute(&DisableHcaIn::new())?;
        }
        self.commands.function().check_alive()
    }
}

impl Drop for Firmware {
    fn drop(&mut self) {
        let function = self.commands.function();
        if let Err(error) = self.shut_down() {
            function.fail(DeviceFailure::NotReleased { detail: error.to_string() });
            // Firmware still remembers pages that are about to go. Resetting a function that is gone takes a minute.
            if function.bus().command_register().is_some() {
                function.bus().reset();
            }
        }
        function.stop_dma();
        function.log_failure();
    }
}
