//! The timed loops, and the server's answer to them.

use std::time::Instant;

use bareverbs::Probe;

use super::meter::Meter;
use super::stream::{Streams, Worker};
use crate::support::failure::Outcome;

/// A loop in a function of its own, so that it has the registers to itself.
macro_rules! run {
    ($worker:expr, |$streams:ident| $body:expr) => {
        $worker.with_streams(
            #[inline(always)]
            |$streams| $body,
        )
    };
}

/// Runs the client's loop to the meter's limit, and returns how many messages completed.
pub fn measure(worker: &mut Worker<impl Probe>, meter: &mut Meter) -> Outcome<u64> {
    match (worker.plan().test.is_bandwidth(), worker.plan().batch.into()) {
        (false, _) => run!(worker, |streams| round_trips(streams, meter)),
        (true, 1) => run!(worker, |streams| fill_windows(streams, meter, 1)),
        (true, batch) => run!(worker, |streams| fill_windows(streams, meter, batch)),
    }
}

/// Runs the server's loop until the client says stop.
pub fn respond(worker: &mut Worker<impl Probe>) -> Outcome {
    match worker.plan().test.is_ping_pong() {
        true => run!(worker, |streams| answer(streams)),
        false => run!(worker, |streams| absorb(streams)),
    }
}

/// Empties each completion queue in turn.
#[inline(always)]
fn absorb(mut streams: Streams<impl Probe>) -> Outcome {
    let mut turn = 0;
    loop {
        while streams.step(turn)?.is_some() {}
        if streams.are_stopped() {
            return Ok(());
        }
        turn = streams.after(turn);
    }
}

/// Answers each message on the queue pair that it came by.
#[inline(always)]
fn answer(mut streams: Streams<impl Probe>) -> Outcome {
    let mut turn = 0;
    while !streams.are_stopped() {
        match streams.step(turn)? {
            Some(index) => turn = index,
            None if streams.polls_all_at_once() => continue,
            None => turn = streams.after(turn),
        }
        while streams.has_arrived(turn, streams.pair(turn).posted) {
            streams.post_one(turn)?;
        }
    }
    Ok(())
}

/// One message at a time, on each queue pair in turn. The clock is read once a round, just after the post, while the
/// message is under way; so one sample ends where the next begins, and none includes the reading.
#[inline(always)]
fn round_trips(mut streams: Streams<impl Probe>, meter: &mut Meter) -> Outcome<u64> {
    let answered = streams.plan().test.is_ping_pong();
    let (mut began, mut done, mut turn) = (Instant::now(), 0, 0);
    loop {
        let again = meter.left_after(done) > 0;
        if again {
            streams.post_one(turn)?;
        }
        if done > 0 {
            began = meter.sample(began, done);
        }
        if !again {
            return streams.drain().map(|()| done);
        }
        let number = streams.pair(turn).posted - 1;
        while !(if answered {
            streams.has_arrived(turn, number)
        } else {
            streams.pair(turn).completed > number
        }) {
            streams.step(turn)?;
        }
        (done, turn) = (done + 1, streams.after(turn));
    }
}

/// Gives each queue pair a batch in turn, as soon as there is room. Only one message at a time is timed, from its
/// post to its completion.
#[inline(always)]
fn fill_windows(mut streams: Streams<impl Probe>, meter: &mut Meter, batch: u64) -> Outcome<u64> {
    let (mut posted, mut turn) = (0, 0);
    let (mut timed_turn, mut timed_number, mut began) = (0, streams.pair(0).posted, Instant::now());
    loop {
        let count = meter.left_after(posted).min(batch);
        if count == 0 {
            break;
        }
        while !streams.has_room(turn, count) {
            streams.step(turn)?;
        }
        if streams.pair(timed_turn).completed > timed_number {
            (timed_turn, timed_number, began) =
                (turn, streams.pair(turn).posted, meter.sample(began, posted));
        }
        streams.post(turn, count)?;
        (posted, turn) = (posted + count, streams.after(turn));
    }
    streams.drain()?;
    meter.sample(began, posted);
    Ok(posted)
}
