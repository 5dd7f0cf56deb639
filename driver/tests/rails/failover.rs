//! Rails that fail under traffic.

use std::time::{Duration, Instant};
use std::{fs, thread};

use bareverbs::cache;
use bareverbs::rails::{BondError, Cause, RailState};
use bareverbs::testing::Fabric;

use crate::support::{LARGE, Pair, function, options, payload, sim, tcp, wait_for, with_sims};

#[test]
fn flapping_rails_leave_and_rejoin_with_the_cache_on_and_off() {
    let fabric = Fabric::new();
    let pair = Pair::sims(&fabric, options(), 2);
    for limits in [cache::Limits::OFF, cache::limits()] {
        cache::set_limits(limits);
        pair.streaming(|| {
            for (name, rail) in [("client0", "rdma0"), ("server1", "rdma1")] {
                let other = if rail == "rdma0" { "rdma1" } else { "rdma0" };
                pair.sees_traffic_on(rail);
                let before = pair.rail(rail);
                function(&fabric, name).set_link(false).unwrap();
                wait_for(|| pair.rail(rail).state != RailState::Up);
                pair.sees_traffic_on(other);
                function(&fabric, name).set_link(true).unwrap();
                wait_for(|| pair.rail(rail).joins > before.joins);
                pair.sees_traffic_on(rail);
            }
        });
    }
}

#[test]
fn tcp_takes_over_while_every_rdma_rail_is_down() {
    let fabric = Fabric::new();
    let pair = Pair::sims(&fabric, options().rail(tcp()), 1);
    pair.streaming(|| {
        pair.sees_traffic_on("rdma0");
        function(&fabric, "client0").set_link(false).unwrap();
        wait_for(|| pair.rail("rdma0").state != RailState::Up);
        let before = pair.rail("tcp0").received_bytes;
        wait_for(|| pair.rail("tcp0").received_bytes > before + 2 * LARGE as u64);
        function(&fabric, "client0").set_link(true).unwrap();
        pair.sees_traffic_on("rdma0");
    });
}

#[test]
fn a_device_that_dies_is_left_behind() {
    let fabric = Fabric::new();
    let server = options().rail(sim(&fabric, "name=sound")).rail(sim(&fabric, "fault=removal@cqe:100"));
    let pair = Pair::new(with_sims(options(), &fabric, "client", 2), server);
    pair.streaming(|| {
        wait_for(|| function_is_gone(&pair));
        pair.sees_traffic_on("rdma0");
    });

    fn function_is_gone(pair: &Pair) -> bool {
        let rail = &pair.client.status(&pair.to_server).unwrap()[1];
        rail.failures > 0 && rail.probes > rail.joins + 1
    }
}

#[test]
fn the_only_rail_comes_back_or_the_deadline_passes() {
    let (fabric, deadline) = (Fabric::new(), Duration::from_secs(4));
    let client = with_sims(options().deadline(deadline), &fabric, "client", 1);
    let pair = Pair::new(client, with_sims(options(), &fabric, "server", 1));
    let cable = function(&fabric, "server0");
    cable.set_link(false).unwrap();
    pair.client.post(&pair.to_server, payload(1, LARGE)).unwrap();
    wait_for(|| pair.client.status(&pair.to_server).unwrap()[0].failures > 0);
    cable.set_link(true).unwrap();
    assert!(*pair.server.receive().unwrap() == payload(1, LARGE));

    let start = Instant::now();
    cable.set_link(false).unwrap();
    let error = pair.client.send(&pair.to_server, &payload(2, LARGE)).unwrap_err();
    assert!(matches!(error, BondError::DeliveryUnknown { cause: Cause::Unreachable(_), .. }), "{error}");
    assert!(start.elapsed() >= deadline);
}

#[test]
fn a_stripe_that_was_held_back_does_not_touch_its_target() {
    let (fabric, folder) = (Fabric::new(), tempfile::tempdir().unwrap());
    let faults = folder.path().join("faults.toml");
    fs::write(&faults, "[[rule]]\naction = 'delay'\ndelay = '2s'\nopcode = 'read'\n").unwrap();
    let slow = sim(&fabric, &format!("name=slow,faults={}", faults.display()));
    let client = options().rail(sim(&fabric, "name=fast")).rail(slow);
    let pair = Pair::new(client, with_sims(options(), &fabric, "server", 2));

    pair.client.send(&pair.to_server, &payload(1, LARGE)).unwrap();
    let first = pair.server.receive().unwrap();
    assert!(*first == payload(1, LARGE) && pair.rail("rdma1").resends > 0);
    let target = first.as_ptr();
    drop(first);

    pair.server.drain_rail("rdma1", true).unwrap();
    pair.client.send(&pair.to_server, &payload(2, LARGE)).unwrap();
    let second = pair.server.receive().unwrap();
    assert_eq!(second.as_ptr(), target);
    assert!(function(&fabric, "slow").stats().unwrap().faults.iter().any(|(_, fired)| *fired > 0));
    thread::sleep(Duration::from_millis(2500));
    assert!(*second == payload(2, LARGE));
}
