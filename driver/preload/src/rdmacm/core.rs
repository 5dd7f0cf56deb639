//! The driver's connection manager, and which of the program's ids each of its own stands for.

use std::collections::HashMap;

use bareverbs::exchange;

use super::key::Key;

pub struct Core {
    pub driver: exchange::Manager,
    pub keys: HashMap<exchange::Id, Key>,
}

impl Core {
    /// The peer takes this for a disconnection, or a rejection.
    pub fn release(&mut self, handle: exchange::Id) {
        self.keys.remove(&handle);
        self.driver.release(handle);
    }
}
