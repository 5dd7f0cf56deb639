//! Firmware that differs from the plain model's, in the ways that Linux's driver provides for.

use std::sync::mpsc;
use std::time::Duration;

use bareverbs::raw::Attributes;
use bareverbs::testing::{Fabric, connect};
use bareverbs::{Connection, Device, Error, ProtectionDomain, QpOptions, QpState, Status};

use crate::support::*;

#[track_caller]
fn deliver((near, far): &mut (Connection, Connection), len: usize) {
    let (message, room) = (holding(near.domain(), &vec![7; len]), far.domain().buffer(len).unwrap());
    far.receive(room).unwrap();
    near.send(message).unwrap();
    near.wait().unwrap();
    assert_eq!(far.wait().unwrap().data(), vec![7; len]);
}

/// Full packets must pass between two such functions, and within one.
#[track_caller]
fn carries_traffic(options: &str) -> ProtectionDomain {
    let mut pair = Fabric::new().options(options).pair().unwrap();
    deliver(&mut pair, 10_000);
    let domain = pair.0.domain().clone();
    deliver(&mut domain.loopback().unwrap(), 10_000);
    domain
}

fn mtu(domain: &ProtectionDomain) -> u32 {
    domain.device().port().unwrap().mtu
}

#[test]
fn a_function_that_is_slow_to_enable_is_not_taken_for_disabled() {
    carries_traffic("firmware=slow-commands");
}

#[test]
fn loopback_is_forced_only_where_it_is_offered() {
    carries_traffic("");
    carries_traffic("firmware=no-force-loopback");
}

#[test]
fn a_mac_need_not_hold_its_address() {
    let port = carries_traffic("pf,firmware=unrelated-mac+l2-table").device().port().unwrap();
    assert!(port.mac.to_ipv4().is_none() && port.gid.to_ip().is_ipv4(), "{port:?}");
}

#[test]
fn roce_is_switched_on() {
    carries_traffic("firmware=roce-off");
}

#[test]
fn the_uplink_is_brought_up() {
    carries_traffic("pf,firmware=uplink-down,timeout=5s");
}

#[test]
fn a_port_that_refuses_changes_is_used_as_it_is() {
    assert_eq!(mtu(&carries_traffic("pf,firmware=fixed-port")), 1024);
    assert_eq!(mtu(&carries_traffic("firmware=fixed-port+jumbo-port")), 1024);
    for options in ["pf,firmware=fixed-port,mtu=4k", "firmware=fixed-port+jumbo-port,mtu=4k"] {
        assert_says(Fabric::new().options(options).domain().unwrap_err(), "the port allows 1024");
    }
}

#[test]
fn firmwares_own_mtus_say_nothing_of_the_network() {
    assert_eq!(mtu(&carries_traffic("pf,firmware=jumbo-port")), 1024);
    // A VF's port has the MTU that the PF's administrator chose.
    assert_eq!(mtu(&carries_traffic("firmware=jumbo-port")), 4096);
}

#[test]
fn a_path_mtu_above_the_ports_is_accepted_and_loses_only_long_packets() {
    let fabric = Fabric::virtual_time();
    for ports in [["pf", "vf"], ["vf", "pf"]] {
        let [(domain, mut cq, mut near), (far_domain, _far_cq, mut far)] = ports.map(|port| {
            let domain = fabric.clone().options(port).domain().unwrap();
            let cq = domain.device().completion_queue(8).unwrap();
            let pair = domain.queue_pair(&cq, &QpOptions::default()).unwrap();
            (domain, cq, pair)
        });
        let ready = |pair: &mut bareverbs::QueuePair, peer: &ProtectionDomain, number| {
            let (port, mut attributes) = (peer.device().port().unwrap(), Attributes::default());
            attributes.path =
                Some(pair.domain().device().path_to(port.gid, port.lid, Some(port.mac)).unwrap());
            (attributes.remote_queue_pair, attributes.mtu, attributes.timeout) =
                (Some(number), Some(4096), Some(14));
            pair.modify(QpState::ReadyToReceive, &attributes).unwrap();
            pair.modify(QpState::ReadyToSend, &attributes).unwrap();
        };
        ready(&mut near, &far_domain, far.number());
        ready(&mut far, &domain, near.number());
        for (len, status) in [(1024, Status::Success), (2048, Status::RetryExceeded)] {
            far.receive(far_domain.buffer(len).unwrap()).unwrap();
            near.send(domain.buffer(len).unwrap()).unwrap();
            assert_eq!(next(&mut cq).status(), status, "{len} bytes from a {}", ports[0]);
        }
    }
    let domain = fabric.options("pf").domain().unwrap();
    let cq = domain.device().completion_queue(8).unwrap();
    assert_says(domain.queue_pair(&cq, &QpOptions::default().mtu(4096)).unwrap_err(), "limit is 1024");
}

#[test]
fn a_lid_that_comes_late_and_changes_is_followed() {
    for quirks in ["late-link", "late-link+no-ib-virt"] {
        let fabric = Fabric::virtual_time().options("ib");
        let (late, other) = (
            fabric.clone().options(&format!("firmware={quirks}")).domain().unwrap(),
            fabric.domain().unwrap(),
        );
        let cq = late.device().completion_queue(1).unwrap();
        let pair = late.queue_pair(&cq, &QpOptions::default()).unwrap();
        // Nothing here asks about the port.
        let mut endpoints: Vec<_> =
            (0..20).map(|_| (pair.endpoint(), fabric.advance(Duration::from_millis(10))).0).collect();
        endpoints.dedup();
        assert_eq!(endpoints.len(), 3, "{quirks}: no LID, a first one and a second: {endpoints:?}");
        deliver(&mut connect(&other, &late, &QpOptions::default()).unwrap(), 8);
    }
}

#[test]
fn thousands_of_pages_are_lent_or_the_limit_is_named() {
    carries_traffic("pf,firmware=many-pages");
    let refusal = Fabric::new().options("firmware=many-pages,memlock=8MiB").domain().unwrap_err();
    assert!(matches!(refusal, Error::LockedMemory { .. }), "{refusal}");
}

#[test]
fn pages_that_firmware_has_too_many_of_are_no_error() {
    carries_traffic("firmware=surplus-pages");
}

#[test]
fn counters_are_optional() {
    assert_says(carries_traffic("firmware=no-counters").device().counters().unwrap_err(), "no counter set");
}

#[test]
fn an_unknown_event_is_passed_over() {
    let domain = carries_traffic("firmware=unknown-events");
    // The notice comes behind the unknown event, on the same queue.
    let notices = domain.device().completion_channel().unwrap();
    // A queue's notice goes with it, so it must outlive the wait.
    let mut cq = domain.device().completion_queue_on(4, &notices).unwrap();
    raise_a_notice(&domain, &mut cq);
    assert!(notices.wait(PATIENCE).is_some());
    domain.device().check().unwrap();
}

#[test]
fn real_time_stamps_are_not_taken_for_ticks() {
    for link in ["eth", "ib"] {
        let domain = carries_traffic(&format!("{link},firmware=real-time-clock"));
        let ((mut near, mut far), device) = (domain.loopback().unwrap(), domain.device());
        far.receive(domain.buffer(1).unwrap()).unwrap();
        let before = device.clock().unwrap();
        near.send(b"x").unwrap();
        let stamp = near.wait().unwrap().timestamp().unwrap();
        assert!((before..=device.clock().unwrap()).contains(&stamp));
        assert_eq!(device.info().clock_khz, 0);
    }
}

fn raise_a_notice(domain: &ProtectionDomain, cq: &mut bareverbs::CompletionQueue) {
    let mut pair = domain.queue_pair(&*cq, &QpOptions::default()).unwrap();
    pair.receive(domain.buffer(1).unwrap()).unwrap();
    cq.arm().unwrap();
    pair.fail().unwrap();
    assert_eq!(cq.poll().unwrap().status(), Status::Flushed);
}

#[test]
fn a_queues_event_does_not_reach_the_next_with_its_number() {
    let device = Device::open(&(private_fabric() + ",firmware=reused-numbers")).unwrap();
    let (domain, notices) = (device.protection_domain().unwrap(), device.completion_channel().unwrap());
    let queue = || device.completion_queue_on(4, &notices).unwrap();
    // The event thread is held up in this queue's notice.
    let ((entered, inside), (release, held)) = (mpsc::channel(), mpsc::channel::<()>());
    let held = std::sync::Mutex::new(held);
    let hold = move |_| _ = (entered.send(()), held.lock().unwrap().recv());
    let (mut holder, mut old, mut last) =
        (device.completion_queue_calling(4, hold).unwrap(), queue(), queue());
    raise_a_notice(&domain, &mut holder);
    inside.recv().unwrap();

    raise_a_notice(&domain, &mut old);
    let number = old.number();
    drop(old);
    let mut new = queue();
    new.arm().unwrap();
    raise_a_notice(&domain, &mut last);
    drop(release);
    assert_eq!((new.number(), notices.wait(PATIENCE)), (number, Some(last.number())));
}

#[test]
fn a_failure_has_the_vendors_code() {
    let (mut near, far) = Fabric::virtual_time().pair().map(|(near, far)| (near.into_queues(), far)).unwrap();
    drop(far);
    (0..2).for_each(|_| near.0.send(b"x").unwrap());
    assert_eq!([(); 2].map(|()| next(&mut near.1).vendor_syndrome()), [0x81, 0xf9]);
}
