//! The logger is the only code of the program's that the driver calls half-way through a drop. If it panics, the
//! device must not be left with memory that the unwinding frees.

#![cfg(feature = "sim")]

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use bareverbs::{Device, DeviceFailure, Error, QpOptions, QueuePair, Result};
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

const PATIENCE: Duration = Duration::from_secs(10);

thread_local! {
    /// The level of the next record at which this thread's logging panics.
    static TRAP: Cell<Option<Level>> = const { Cell::new(None) };
}

struct Trapped;

impl Subscriber for Trapped {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn event(&self, event: &Event<'_>) {
        if TRAP.get() == Some(*event.metadata().level()) {
            TRAP.set(None);
            panic!("the logger fails");
        }
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

/// Drops a queue pair while the logger panics at `level`, and returns how the device failed.
fn drop_with_panic(options: &str, level: Level) -> Result<DeviceFailure> {
    // On a busy machine the event thread often logs a failure first, and then nothing panics.
    let mut tries = (0..100).filter_map(|_| try_drop_with_panic(options, level).transpose());
    tries.next().expect("the logger was not called")
}

fn try_drop_with_panic(options: &str, level: Level) -> Result<Option<DeviceFailure>> {
    let device = Device::open(&format!("sim:fabric=unwinding-{}-{level},{options}", std::process::id()))?;
    let domain = device.protection_domain()?;
    let (mut cq, senders) = (device.completion_queue(8)?, device.completion_queue(8)?);
    let connected_to = |sender: &mut QueuePair, cq| -> Result<QueuePair> {
        let mut pair = domain.queue_pair(&cq, &QpOptions::default())?;
        pair.connect(&sender.endpoint())?;
        sender.connect(&pair.endpoint()).map(|()| pair)
    };
    let sender = || domain.queue_pair(&senders, &QpOptions::default());
    let (mut first, mut second, buffer) = (sender()?, sender()?, domain.buffer(8)?);
    let dropped = connected_to(&mut first, cq.handle())?;
    TRAP.set(Some(level));
    _ = catch_unwind(AssertUnwindSafe(|| drop(dropped)));
    if TRAP.take().is_some() {
        return Ok(None);
    }
    if let Err(Error::DeviceFailed(failure)) = device.check() {
        return Ok(Some(failure));
    }

    // The next queue pair gets the freed ring and record, which the device still reads for the dropped one.
    let mut heir = connected_to(&mut second, cq.handle())?;
    heir.receive(buffer)?;
    second.send(b"the heir")?;
    let received = cq.wait(PATIENCE)?.expect("no completion came");
    let held = received.data();
    first.send(b"a zombie")?;
    _ = cq.wait(PATIENCE);
    panic!(
        "the device still runs, and a borrowed buffer says {:?}",
        str::from_utf8(std::hint::black_box(held))
    );
}

#[test]
fn a_logger_that_panics_in_a_drop_stops_the_device() -> Result<()> {
    tracing::subscriber::set_global_default(Trapped).unwrap();
    let before_the_reset = drop_with_panic("", Level::TRACE)?;
    assert!(matches!(before_the_reset, DeviceFailure::Abandoned { .. }), "{before_the_reset}");
    let after_a_refusal = drop_with_panic("fault=bad-status@2rst_qp", Level::ERROR)?;
    assert!(matches!(after_a_refusal, DeviceFailure::NotReleased { .. }), "{after_a_refusal}");
    Ok(())
}
