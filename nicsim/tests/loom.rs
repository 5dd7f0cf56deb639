//! Checks with loom that no doorbell or frame is stranded between the application and the background thread.
//!
//! The real parker and hand-off are compiled here against loom's primitives. The background thread always parks with
//! no timeout, so stranded work shows as a deadlock. Run with `RUSTFLAGS="--cfg loom" cargo test --test loom`.

#![cfg(loom)]
#![allow(dead_code, reason = "the test takes whole source files")]

#[path = "../src/runtime/threaded/handoff.rs"]
mod handoff;
#[path = "../src/sys/parker.rs"]
pub(crate) mod parker;

/// The paths by which those files name each other.
mod sys {
    pub(crate) use crate::{parker, sync};
}

pub(crate) mod sync {
    pub(crate) use loom::cell::UnsafeCell;
    pub(crate) use loom::sync::atomic::{AtomicBool, AtomicU32, Ordering, fence};
    use loom::sync::{Condvar, Mutex};

    #[derive(Debug, Default)]
    pub(crate) struct Futex {
        pub(crate) word: AtomicU32,
        queue: Mutex<()>,
        sleepers: Condvar,
    }

    impl Futex {
        pub(crate) fn wait(&self, expected: u32, timeout: Option<std::time::Duration>) {
            let queue = self.queue.lock().unwrap();
            if self.word.load(Ordering::Relaxed) == expected && timeout.is_none() {
                drop(self.sleepers.wait(queue));
            }
        }

        pub(crate) fn wake(&self) {
            let _queue = self.queue.lock().unwrap();
            self.sleepers.notify_one();
        }
    }

    pub(crate) const SPINS: u32 = 1;

    pub(crate) fn back_off(_: u32) {
        loom::thread::yield_now();
    }
}

use loom::sync::Arc;
use loom::thread;

use crate::handoff::{Handoff, Model};
use crate::parker::{Parker, SleepState};
use crate::sync::{AtomicBool, AtomicU32, Ordering, fence};

/// Each doorbell and each frame leaves a job, as a timer or a long message does, that only the background thread
/// finishes.
struct Toy {
    frames_sent: Arc<AtomicU32>,
    frames_taken: u32,
    jobs: u32,
}

impl Toy {
    fn receive(&mut self) -> bool {
        let any = self.has_input();
        self.frames_taken += u32::from(any);
        self.jobs += u32::from(any);
        any
    }
}

impl Model for Toy {
    fn doorbell(&mut self, _: u64, _: [u8; 8]) {
        self.jobs += 1;
    }

    fn has_input(&self) -> bool {
        self.frames_sent.load(Ordering::Acquire) > self.frames_taken
    }
}

struct World {
    handoff: Handoff<Toy>,
    parker: Parker,
    frames_sent: Arc<AtomicU32>,
}

type Actor = fn(&World);

fn ring_doorbell(world: &World) {
    world.handoff.doorbell(&world.parker, 0, [0; 8]);
}

fn poll(world: &World) {
    world.handoff.try_step(&world.parker, Toy::receive);
}

fn read_register(world: &World) {
    world.handoff.look(&world.parker, |_| ());
}

fn send_frame(world: &World) {
    world.frames_sent.store(1, Ordering::Release);
    world.parker.unpark(SleepState::OnCall);
}

/// Runs each actor once on a thread of its own, and serves until `jobs` jobs are done.
fn check(actors: &'static [Actor], jobs: u32) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(2);
    model.check(move || {
        let frames_sent = Arc::new(AtomicU32::new(0));
        let handoff = Handoff::new(Toy { frames_sent: Arc::clone(&frames_sent), frames_taken: 0, jobs: 0 });
        let world = Arc::new(World { handoff, parker: Parker::default(), frames_sent });
        let spawn = |&actor: &Actor| {
            let world = Arc::clone(&world);
            thread::spawn(move || actor(&world))
        };
        let threads: Vec<_> = actors.iter().map(spawn).collect();
        let mut done = 0;
        loop {
            let served = world.handoff.try_with(|toy| {
                toy.receive();
                std::mem::take(&mut toy.jobs)
            });
            done += served.unwrap_or(0);
            if done == jobs {
                break;
            }
            // Like the real thread, it sleeps no longer than the model's own deadline, which here is now.
            let plan = |toy: &mut Toy| (SleepState::Parked, (toy.jobs > 0).then_some(Default::default()));
            if served.and_then(|_| world.handoff.park(&world.parker, plan)).is_none() {
                // A caller has the model, and the real thread naps.
                thread::yield_now();
            }
        }
        threads.into_iter().for_each(|thread| thread.join().unwrap());
    });
}

#[test]
fn a_last_doorbell_is_served() {
    check(&[ring_doorbell], 1);
}

#[test]
fn a_doorbell_that_meets_another_caller_is_served() {
    check(&[ring_doorbell, poll], 1);
    check(&[ring_doorbell, read_register], 1);
}

#[test]
fn a_frame_that_races_the_last_poll_is_served() {
    check(&[send_frame, poll], 1);
}

#[test]
fn a_frame_and_a_doorbell_are_both_served() {
    check(&[send_frame, ring_doorbell], 2);
}

/// A ring that the function stops polling, as `net/shm` does it, while a peer sends.
#[test]
fn a_frame_in_a_ring_that_is_being_retired_is_served() {
    #[derive(Default)]
    struct Ring {
        frame: AtomicBool,
        wants_notice: AtomicBool,
        noticed: AtomicBool,
    }
    struct Reader(Arc<Ring>, bool);
    impl Model for Reader {
        fn doorbell(&mut self, _: u64, _: [u8; 8]) {}

        fn has_input(&self) -> bool {
            let Self(ring, polled) = self;
            if *polled { &ring.frame } else { &ring.noticed }.load(Ordering::Acquire)
        }
    }

    loom::model(|| {
        let ring = Arc::new(Ring::default());
        let shared = Arc::new((Handoff::new(Reader(Arc::clone(&ring), true)), Parker::default()));
        let peer = Arc::clone(&shared);
        let sender = thread::spawn(move || {
            ring.frame.store(true, Ordering::Release);
            fence(Ordering::SeqCst);
            if ring.wants_notice.load(Ordering::Relaxed) {
                ring.noticed.store(true, Ordering::Release);
                peer.1.unpark(SleepState::OnCall);
            } else {
                peer.1.unpark_in_order(SleepState::OnCall);
            }
        });
        shared.0.with(|Reader(ring, polled)| {
            ring.wants_notice.store(true, Ordering::Relaxed);
            fence(Ordering::SeqCst);
            *polled = ring.frame.load(Ordering::Acquire);
        });
        while !shared.0.with(|reader| reader.has_input()) {
            shared.0.park(&shared.1, |_| (SleepState::Parked, None));
        }
        sender.join().unwrap();
    });
}

#[test]
fn a_parked_thread_stops() {
    loom::model(|| {
        let frames_sent = Arc::new(AtomicU32::new(0));
        let shared =
            Arc::new((Handoff::new(Toy { frames_sent, frames_taken: 0, jobs: 0 }), Parker::default()));
        let stopper = Arc::clone(&shared);
        let thread = thread::spawn(move || stopper.0.stop(&stopper.1));
        while !shared.0.is_stopped() {
            shared.0.park(&shared.1, |_| (SleepState::Parked, None));
        }
        thread.join().unwrap();
    });
}
