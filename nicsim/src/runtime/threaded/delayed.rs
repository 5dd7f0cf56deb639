//! The thread of a strict function. It alone moves frames, and it waits before each step.

use super::Shared;
use super::background::Retry;
use crate::runtime::strict::{Delays, Pages};
use crate::sys::parker::SleepState;

pub(super) fn run(shared: &Shared, mut delays: Delays, pages: &Pages) {
    let (handoff, mut retry) = (&shared.handoff, Retry::new());
    while !handoff.is_stopped() {
        std::thread::sleep(delays.draw());
        let moved = handoff.with(|stepper| {
            // Frames come before timers, or the wait would make an acknowledgement that has arrived seem lost.
            let moved = stepper.exchange();
            stepper.tick();
            pages.take_findings().iter().for_each(|line| stepper.node.log.report(line));
            moved
        });
        if moved > 0 {
            retry = Retry::new();
            continue;
        }
        handoff.park(shared.parker(), |stepper| {
            let retry = stepper.node.function.has_output().then(|| retry.next());
            (SleepState::Parked, stepper.time_to_deadline().into_iter().chain(retry).min())
        });
    }
    handoff.with(|stepper| pages.last_findings().iter().for_each(|line| stepper.node.log.report(line)));
}
