//! Changes to the machine that are taken back, last first, if a later one fails.

use std::path::{Path, PathBuf};

use bareverbs::host::{BindRecord, Host, PciAddress};

use super::kernel::Kernel;
use crate::support::failure::{Failure, Outcome};

/// One change.
pub enum Step {
    Store(PathBuf, String),
    Ip(Vec<String>),
    Record(PciAddress, Option<Box<BindRecord>>),
}

impl Step {
    pub fn store(directory: &Path, attribute: &str, value: impl ToString) -> Self {
        Self::Store(directory.join(attribute), value.to_string())
    }
}

pub struct Transaction<'a> {
    pub host: &'a Host,
    pub kernel: &'a dyn Kernel,
    undo: Vec<Step>,
}

impl<'a> Transaction<'a> {
    /// Runs `work`, and on failure puts back what it had changed.
    pub fn run<T>(
        host: &'a Host,
        kernel: &'a dyn Kernel,
        work: impl FnOnce(&mut Self) -> Outcome<T>,
    ) -> Outcome<T> {
        let mut transaction = Self { host, kernel, undo: Vec::new() };
        work(&mut transaction).map_err(|failure| transaction.roll_back(failure))
    }

    /// Takes `step`, which `undo` would take back.
    pub fn change(&mut self, step: Step, undo: Step) -> Outcome {
        self.apply(&step)?;
        self.on_failure(undo);
        Ok(())
    }

    pub fn on_failure(&mut self, undo: Step) {
        self.undo.push(undo);
    }

    /// Takes a step that needs no undoing.
    pub fn apply(&self, step: &Step) -> Outcome {
        match step {
            Step::Store(attribute, value) => self.kernel.store(attribute, value).map_err(|error| {
                let attribute = attribute.display();
                Failure::new(format!("cannot write {value:?} to {attribute}: {error}; `dmesg` may say why"))
            }),
            Step::Ip(args) => {
                self.kernel.run("ip", &args.iter().map(String::as_str).collect::<Vec<_>>()).map(drop)
            }
            Step::Record(address, Some(record)) => Ok(self.host.save_bind_record(*address, record)?),
            Step::Record(address, None) => Ok(self.host.remove_bind_record(*address)?),
        }
    }

    fn roll_back(&self, failure: Failure) -> Failure {
        if self.undo.is_empty() {
            return failure;
        }
        // Stopping at a step that fails keeps the record, from which `unbind` can try again.
        match self.undo.iter().rev().try_for_each(|step| self.apply(step)) {
            Ok(()) => Failure::new(format!("{failure}\nthe earlier steps were undone")),
            Err(stuck) => Failure::new(format!(
                "{failure}\nundoing the earlier steps failed too: {stuck}\n`bareverbs unbind` tries again"
            )),
        }
    }
}
