//! The thread of a strict function. It alone moves frames, and it waits before each step.

use super::Shared;
use super::background::Retry;
use crate::bell::Rest;
use crate::strict::{Delays, Pages};

pub(super) fn run(shared: &Shared, mut delays: Delays, pages: &Pages) {
    let (handoff, mut retry) = (&shared.handoff, Retry::new());
    while !handoff.is_stopped() {
        std::thread::sleep(delays.draw());
        let moved = handoff.with(|machine| {
            // Frames come before timers, or the wait would make an acknowledgement that has arrived seem lost.
            let moved = machine.exchange();
            machine.tick();
            pages.take_findings().iter().for_each(|line| machine.outlet.explain(line));
            moved
        });
        if moved > 0 {
            retry = Retry::new();
            continue;
        }
        handoff.rest(shared.bell(), |machine| {
            let retry = machine.function.has_output().then(|| retry.next());
            (Rest::Parked, machine.time_to_deadline().into_iter().chain(retry).min())
        });
    }
    handoff.with(|machine| pages.last_findings().iter().for_each(|line| machine.outlet.explain(line)));
}
