//! The thread of a strict function. It alone moves frames, and it waits before each step.

use std::time::Duration;

use super::Shared;
use crate::bell::Rest;
use crate::strict::{Delays, Pages};

pub(super) fn run(shared: &Shared, mut delays: Delays, pages: &Pages) {
    let handoff = &shared.handoff;
    while !handoff.is_stopped() {
        std::thread::sleep(delays.draw());
        let moved = handoff.with(|machine| {
            // Frames come before timers, or the wait would make an acknowledgement that has arrived seem lost.
            let moved = machine.exchange();
            machine.tick();
            pages.take_findings().iter().for_each(|line| machine.outlet.explain(line));
            moved
        });
        if moved == 0 {
            handoff.rest(shared.bell(), |machine| {
                let has_output = machine.function.has_output();
                (Rest::Parked, if has_output { Some(Duration::ZERO) } else { machine.time_to_deadline() })
            });
        }
    }
    handoff.with(|machine| pages.last_findings().iter().for_each(|line| machine.outlet.explain(line)));
}
