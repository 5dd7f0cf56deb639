//! Set-up that the tests share.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use bareverbs::{
    Buffer, Completion, CompletionQueue, Connection, Connector, Device, ProtectionDomain, QpOptions,
    QueuePair,
};

pub const PATIENCE: Duration = Duration::from_secs(60);

/// A device string for a fabric that no other test is on.
pub fn private_fabric() -> String {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    format!("sim:fabric=verbs-{}-{}", std::process::id(), NEXT.fetch_add(1, Ordering::Relaxed))
}

pub fn domain_on(spec: &str) -> ProtectionDomain {
    Device::open(spec).unwrap().protection_domain().unwrap()
}

pub fn domain() -> ProtectionDomain {
    domain_on(&private_fabric())
}

pub fn loopback(options: QpOptions) -> (ProtectionDomain, Connection, Connection) {
    let domain = domain();
    let (first, second) = Connector::new(&domain).queues(options).loopback().unwrap();
    (domain, first, second)
}

pub fn join(first: &mut QueuePair, second: &mut QueuePair) {
    first.connect(&second.endpoint()).unwrap();
    second.connect(&first.endpoint()).unwrap();
}

pub fn holding(domain: &ProtectionDomain, bytes: &[u8]) -> Buffer {
    let mut buffer = domain.buffer(bytes.len()).unwrap();
    buffer.copy_from_slice(bytes);
    buffer
}

/// The next completion, whatever its status.
#[track_caller]
pub fn next(cq: &mut CompletionQueue) -> Completion {
    cq.wait(PATIENCE).unwrap().expect("no completion came")
}

#[track_caller]
pub fn assert_says(error: impl std::fmt::Display, words: &str) {
    assert!(error.to_string().contains(words), "{error} does not say {words:?}");
}
