//! A link that comes up some time after the function, in stages.

use std::time::Duration;

use hwmodel::eqe::PortChange;

use crate::device::Nic;
use crate::device::faults::Task;

const STAGE_TIME: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LinkStage {
    /// There is no LID.
    Training,
    /// The subnet manager has given a LID that it is going to change.
    Initialising,
    Ready,
}

impl Nic {
    /// Starts the wait for the link's next stage, if there is one.
    pub(in crate::device) fn await_link(&mut self) {
        self.faults.finish(Task::Link);
        if self.vport.stage != LinkStage::Ready {
            self.faults.begin(Task::Link, STAGE_TIME);
        }
    }

    /// Takes the link to its next stage, if that is due.
    pub(in crate::device) fn train_link(&mut self) {
        if self.faults.is_due(Task::Link) != Some(true) {
            return;
        }
        let next = match self.vport.stage {
            LinkStage::Training => LinkStage::Initialising,
            _ => LinkStage::Ready,
        };
        self.change_vport(|vport| vport.stage = next);
        if self.vport.is_infiniband() {
            self.announce(PortChange::LID);
        }
        self.await_link();
    }
}
