//! The timed loops, and the server's answer to them.

use std::time::Instant;

use bareverbs::Probe;

use super::meter::Meter;
use super::stream::Stream;
use crate::support::failure::Outcome;

/// Runs the client's loop to the meter's limit, and returns how many messages completed.
pub fn measure<P: Probe>(streams: &mut [Stream<P>], meter: &mut Meter) -> Outcome<u64> {
    let first = sum(streams, Stream::posted);
    match (streams[0].plan().test.is_bandwidth(), &mut *streams) {
        (true, [stream]) => fill_window(stream, meter)?,
        (false, [stream]) => round_trips(stream, meter)?,
        (true, streams) => fill_windows(streams, meter)?,
        (false, streams) => round_trips_in_turn(streams, meter)?,
    }
    streams.iter_mut().try_for_each(Stream::drain)?;
    Ok(sum(streams, Stream::posted) - first)
}

fn sum<P>(streams: &[Stream<P>], count: fn(&Stream<P>) -> u64) -> u64 {
    streams.iter().map(count).sum()
}

/// Runs the server's loop until the client says stop.
pub fn respond<P: Probe>(streams: &mut [Stream<P>]) -> Outcome {
    let answers = streams[0].plan().test.is_ping_pong();
    if let [stream] = streams {
        while !stream.is_stopped() {
            serve(stream, answers)?;
        }
    }
    while !streams.iter().all(Stream::is_stopped) {
        streams.iter_mut().try_for_each(|stream| serve(stream, answers))?;
    }
    Ok(())
}

#[inline(always)]
fn serve(stream: &mut Stream<impl Probe>, answers: bool) -> Outcome {
    stream.step()?;
    if answers && stream.has_arrived(stream.posted()) {
        stream.post_one()?;
    }
    Ok(())
}

/// Waits for the end of the last round trip that was begun.
#[inline(always)]
fn await_answer(stream: &mut Stream<impl Probe>, answered: bool) -> Outcome {
    let number = stream.posted() - 1;
    while !(if answered { stream.has_arrived(number) } else { stream.completed() > number }) {
        stream.step()?;
    }
    Ok(())
}

/// One message at a time. The clock is read once a round, just after the post, while the message is under way;
/// so one sample ends where the next begins, and none includes the reading.
fn round_trips(stream: &mut Stream<impl Probe>, meter: &mut Meter) -> Outcome {
    let answered = stream.plan().test.is_ping_pong();
    let mut began = Instant::now();
    let mut done = 0;
    stream.post_one()?;
    loop {
        await_answer(stream, answered)?;
        done += 1;
        let again = meter.left_after(done) > 0;
        if again {
            stream.post_one()?;
        }
        began = meter.sample(began, done);
        if !again {
            return Ok(());
        }
    }
}

/// Keeps the window full. Only one message at a time is timed, from its post to its completion.
fn fill_window(stream: &mut Stream<impl Probe>, meter: &mut Meter) -> Outcome {
    let (first, batch) = (stream.posted(), u64::from(stream.plan().batch));
    let mut timed = None;
    loop {
        let count = meter.left_after(stream.posted() - first).min(batch);
        if count == 0 {
            break;
        }
        while stream.room() < count {
            stream.step()?;
        }
        timed = match timed {
            Some((number, _)) if stream.completed() <= number => timed,
            Some((_, began)) => Some((stream.posted(), meter.sample(began, stream.completed() - first))),
            None => Some((stream.posted(), Instant::now())),
        };
        stream.post_batch(count)?;
    }
    stream.drain()?;
    if let Some((_, began)) = timed {
        meter.sample(began, stream.completed() - first);
    }
    Ok(())
}

/// One message at a time, on each queue pair in turn.
fn round_trips_in_turn(streams: &mut [Stream<impl Probe>], meter: &mut Meter) -> Outcome {
    let answered = streams[0].plan().test.is_ping_pong();
    let mut began = Instant::now();
    for (done, turn) in (1..).zip((0..streams.len()).cycle()) {
        streams[turn].post_one()?;
        await_answer(&mut streams[turn], answered)?;
        began = meter.sample(began, done);
        if meter.left_after(done) == 0 {
            break;
        }
    }
    Ok(())
}

/// Gives each queue pair a batch in turn, as soon as it has room. One message at a time of the first is timed.
fn fill_windows(streams: &mut [Stream<impl Probe>], meter: &mut Meter) -> Outcome {
    let batch = u64::from(streams[0].plan().batch);
    let (mut posted, mut number, mut began) = (0, streams[0].posted(), Instant::now());
    for turn in (0..streams.len()).cycle() {
        let (stream, count) = (&mut streams[turn], meter.left_after(posted).min(batch));
        if count == 0 {
            break;
        }
        while stream.room() < count {
            stream.step()?;
        }
        if turn == 0 && stream.completed() > number {
            (number, began) = (stream.posted(), meter.sample(began, posted));
        }
        stream.post_batch(count)?;
        posted += count;
    }
    streams[0].drain()?;
    meter.sample(began, posted);
    Ok(())
}
