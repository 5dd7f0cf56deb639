//! The timed loops, and the server's answer to them.

use std::time::Instant;

use bareverbs::Probe;

use super::meter::Meter;
use super::side::Side;
use crate::support::failure::Outcome;

/// Runs the client's loop to the meter's limit, and returns how many messages completed.
pub fn measure<P: Probe>(sides: &mut [Side<P>], meter: &mut Meter) -> Outcome<u64> {
    let first = sum(sides, Side::posted);
    match (sides[0].plan().test.is_bandwidth(), &mut *sides) {
        (true, [side]) => stream(side, meter)?,
        (false, [side]) => round_trips(side, meter)?,
        (true, sides) => streams(sides, meter)?,
        (false, sides) => round_trips_in_turn(sides, meter)?,
    }
    sides.iter_mut().try_for_each(Side::drain)?;
    Ok(sum(sides, Side::posted) - first)
}

fn sum<P>(sides: &[Side<P>], count: fn(&Side<P>) -> u64) -> u64 {
    sides.iter().map(count).sum()
}

/// Runs the server's loop until the client says stop.
pub fn respond<P: Probe>(sides: &mut [Side<P>]) -> Outcome {
    let answers = sides[0].plan().test.is_ping_pong();
    if let [side] = sides {
        while !side.is_stopped() {
            serve(side, answers)?;
        }
    }
    while !sides.iter().all(Side::is_stopped) {
        sides.iter_mut().try_for_each(|side| serve(side, answers))?;
    }
    Ok(())
}

#[inline(always)]
fn serve(side: &mut Side<impl Probe>, answers: bool) -> Outcome {
    side.step()?;
    if answers && side.has_arrived(side.posted()) {
        side.post_one()?;
    }
    Ok(())
}

/// Waits for the end of the last round trip that was begun.
#[inline(always)]
fn await_answer(side: &mut Side<impl Probe>, answered: bool) -> Outcome {
    let number = side.posted() - 1;
    while !(if answered { side.has_arrived(number) } else { side.completed() > number }) {
        side.step()?;
    }
    Ok(())
}

/// One message at a time. The clock is read once a round, just after the post, while the message is under way;
/// so one sample ends where the next begins, and none includes the reading.
fn round_trips(side: &mut Side<impl Probe>, meter: &mut Meter) -> Outcome {
    let answered = side.plan().test.is_ping_pong();
    let mut began = Instant::now();
    let mut done = 0;
    side.post_one()?;
    loop {
        await_answer(side, answered)?;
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
fn stream(side: &mut Side<impl Probe>, meter: &mut Meter) -> Outcome {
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

/// One message at a time, on each queue pair in turn.
fn round_trips_in_turn(sides: &mut [Side<impl Probe>], meter: &mut Meter) -> Outcome {
    let answered = sides[0].plan().test.is_ping_pong();
    let mut began = Instant::now();
    for (done, turn) in (1..).zip((0..sides.len()).cycle()) {
        sides[turn].post_one()?;
        await_answer(&mut sides[turn], answered)?;
        began = meter.sample(began, done);
        if meter.left_after(done) == 0 {
            break;
        }
    }
    Ok(())
}

/// Gives each queue pair a batch in turn, as soon as it has room. One message at a time of the first is timed.
fn streams(sides: &mut [Side<impl Probe>], meter: &mut Meter) -> Outcome {
    let batch = u64::from(sides[0].plan().batch);
    let (mut posted, mut number, mut began) = (0, sides[0].posted(), Instant::now());
    for turn in (0..sides.len()).cycle() {
        let (side, count) = (&mut sides[turn], meter.left_after(posted).min(batch));
        if count == 0 {
            break;
        }
        while side.room() < count {
            side.step()?;
        }
        if turn == 0 && side.completed() > number {
            (number, began) = (side.posted(), meter.sample(began, posted));
        }
        side.post_batch(count)?;
        posted += count;
    }
    sides[0].drain()?;
    meter.sample(began, posted);
    Ok(())
}
