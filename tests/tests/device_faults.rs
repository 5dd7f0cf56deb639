//! What a program sees when its device fails under traffic: a typed error in good time, and no panic.

use std::sync::mpsc;

use bareverbs::{Device, DeviceFailure, Error};
use bareverbs_tests::DEADLINE;

/// Sends messages round a loopback pair until something fails. Returns the error, and how many arrived before it.
fn run_until_error(options: &str) -> (Error, u32) {
    let spec = format!("sim:fabric=faults{},{options}", std::process::id());
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || {
        let mut arrived = 0;
        let mut traffic = || {
            let pd = Device::open(spec.as_str())?.protection_domain()?;
            let (mut near, mut far) = pd.loopback()?;
            loop {
                far.receive(pd.buffer(4)?)?;
                near.send(&u32::to_be_bytes(arrived))?;
                assert_eq!(far.wait()?.data(), u32::to_be_bytes(arrived));
                arrived += 1;
                near.wait()?;
            }
        };
        // Everything has been dropped by now, so a drop that hangs is caught too.
        let Err::<std::convert::Infallible, Error>(error) = traffic();
        sender.send((error, arrived))
    });
    receiver.recv_timeout(DEADLINE).expect("the program neither hangs nor panics")
}

#[track_caller]
fn failure_at_message_50(kind: &str) -> DeviceFailure {
    // Each message makes two completions.
    match run_until_error(&format!("fault={kind}@cqe:101,timeout=2s")) {
        (Error::DeviceFailed(failure), 50 | 51) => failure,
        other => panic!("{kind}: {other:?}"),
    }
}

#[test]
fn surprise_removal() {
    assert_eq!(failure_at_message_50("removal"), DeviceFailure::Removed);
}

#[test]
fn a_fatal_syndrome() {
    assert!(failure_at_message_50("fatal-syndrome").to_string().contains("HW_FATAL_ERR"));
}

#[test]
fn a_garbage_completion() {
    assert!(matches!(failure_at_message_50("garbage-cqe"), DeviceFailure::BadCompletion { .. }));
}

#[test]
fn a_command_that_is_never_answered() {
    assert!(matches!(failure_at_message_50("command-timeout"), DeviceFailure::CommandTimeout { .. }));
}

#[test]
fn a_garbage_event() {
    let (error, arrived) = run_until_error("fault=garbage-eqe@cqe:101");
    assert!(matches!(error, Error::DeviceFailed(DeviceFailure::BadEvent { .. })) && arrived >= 50, "{error}");
}

#[test]
fn a_refused_command_is_named() {
    let (error, _) = run_until_error("pf,fault=bad-status@create_qp:2");
    assert!(error.to_string().contains("refused CREATE_QP with status INT_ERR"), "{error}");
}

#[test]
fn a_device_that_is_dead_from_the_start() {
    assert!(matches!(run_until_error("fault=removal"), (Error::DeviceFailed(DeviceFailure::Removed), 0)));
    assert!(matches!(
        run_until_error("fault=fatal-syndrome").0,
        Error::DeviceFailed(DeviceFailure::Fatal { .. })
    ));
}

#[test]
fn removal_while_a_command_waits_for_pages() {
    // The first two give the pages that firmware needs to start.
    let (error, _) = run_until_error("pf,fault=removal@manage_pages:3");
    assert!(matches!(error, Error::DeviceFailed(DeviceFailure::Removed)), "{error}");
}
