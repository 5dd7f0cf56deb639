//! The timed loops, and the server's answer to them.

use std::time::Instant;

use super::meter::Meter;
use super::side::Side;
use crate::failure::Outcome;

/// Runs the client's loop to the meter's limit, and returns how many messages completed.
pub fn measure(side: &mut Side, meter: &mut Meter) -> Outcome<u64> {
    let first = side.posted();
    if side.plan().test.is_bandwidth() {
        stream(side, meter)?;
    } else {
        round_trips(side, meter)?;
    }
    side.drain()?;
    Ok(side.posted() - first)
}

/// Runs the server's loop until the client says stop.
pub fn respond(side: &mut Side) -> Outcome {
    let answers = side.plan().test.is_ping_pong();
    while !side.is_stopped() {
        side.step()?;
        if answers && side.has_arrived(side.posted()) {
            side.post_one()?;
        }
    }
    Ok(())
}

/// One message at a time. The clock is read once a round, just after the post, while the message is under way;
/// so one sample ends where the next begins, and none includes the reading.
fn round_trips(side: &mut Side, meter: &mut Meter) -> Outcome {
    let answered = side.plan().test.is_ping_pong();
    let mut began = Instant::now();
    let mut done = 0;
    side.post_one()?;
    loop {
        let number = side.posted() - 1;
        while !(if answered { side.has_arrived(number) } else { side.completed() > number }) {
            side.step()?;
        }
        done += 1;
        let again = meter.left_after(done) > 0;
        if again {
            side.post_one()?;
        }
        began = meter.sample(began, done);
        if !again {
            return Ok(());
        }
    }
}

/// Keeps the window full. Only one message at a time is timed, from its post to its completion.
fn stream(side: &mut Side, meter: &mut Meter) -> Outcome {
    let (first, batch) = (side.posted(), u64::from(side.plan().batch));
    let mut timed = None;
    loop {
        let count = meter.left_after(side.posted() - first).min(batch);
        if count == 0 {
            break;
        }
        while side.room() < count {
            side.step()?;
        }
        timed = match timed {
            Some((number, _)) if side.completed() <= number => timed,
            Some((_, began)) => Some((side.posted(), meter.sample(began, side.completed() - first))),
            None => Some((side.posted(), Instant::now())),
        };
        side.post_batch(count)?;
    }
    side.drain()?;
    if let Some((_, began)) = timed {
        meter.sample(began, side.completed() - first);
    }
    Ok(())
}
