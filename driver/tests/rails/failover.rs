//! Rails that fail under traffic.

use std::time::{Duration, Instant};

use bareverbs::cache;
use bareverbs::rails::{BondError, Cause, RailState};
use bareverbs::testing::Fabric;

use crate::support::{LARGE, Pair, function, options, payload, tcp, wait_for, with_sims};

#[test]
fn flapping_rails_leave_and_rejoin_with_the_cache_on_and_off_and_on_the_strict_model() {
    for (limits, model) in
        [(cache::Limits::OFF, "eth"), (cache::limits(), "eth"), (cache::limits(), "strict")]
    {
        let fabric = Fabric::new().options(model);
        let pair = Pair::sims(&fabric, options(), 2);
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
fn a_known_peer_is_reached_while_its_first_rail_is_down() {
    let fabric = Fabric::new();
    let [client, server] =
        ["client", "server"].map(|side| with_sims(options(), &fabric, side, 2).open().unwrap());
    let address = server.address().unwrap();
    function(&fabric, "server0").set_link(false).unwrap();
    let peer = client.connect_to(&address).unwrap();
    client.send(&peer, &payload(1, LARGE)).unwrap();
    assert!(*server.receive().unwrap() == payload(1, LARGE));
    assert_eq!(client.status(&peer).unwrap()[0].joins, 0);
    function(&fabric, "server0").set_link(true).unwrap();
    wait_for(|| client.status(&peer).unwrap()[0].state == RailState::Up);
}

#[test]
fn rails_that_flap_at_both_ends_rejoin() {
    let (fabric, plan) = (Fabric::new(), tempfile::NamedTempFile::new().unwrap());
    // Each end's link returns a little before or after the other's. Both count from the first read, which keeps them in step.
    let rule = |function, start| {
        format!(
            "[[rule]]\naction = 'link-down'\nfunction = '{function}'\nopcode = 'read'\ndirection = 'both'\n\
             start = '{start}ms'\nfor = '300ms'\nevery = '700ms'\n"
        )
    };
    let rules = [("client0", 100), ("client1", 100), ("server0", 140), ("server1", 140)];
    std::fs::write(&plan, rules.map(|(function, start)| rule(function, start)).concat()).unwrap();
    let fabric = fabric.options(&format!("faults={}", plan.path().display()));
    let pair = Pair::sims(&fabric, options(), 2);
    pair.streaming(|| wait_for(|| pair.rails().iter().all(|rail| rail.joins > 3)));
}
