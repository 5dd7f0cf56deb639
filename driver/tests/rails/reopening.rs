//! Rails whose device fails, and is opened again.

use std::fs;

use bareverbs::rails::RailState;
use bareverbs::testing::Fabric;

use crate::support::{LARGE, Pair, function, functions, options, payload, sim, wait_for, with_sims};

#[test]
fn the_only_device_fails_again_and_again_at_either_end() {
    for (client, server) in [("fault=removal@cqe:150", "eth"), ("eth", "fault=fatal-syndrome@cqe:150")] {
        let fabric = Fabric::new();
        let [client, server] = [client, server].map(|faults| options().rail(sim(&fabric, faults)));
        let pair = Pair::new(client, server);
        pair.streaming(|| {
            wait_for(|| pair.rail("rdma0").joins > 2);
            pair.sees_traffic_on("rdma0");
        });
    }
}

/// As with a card, this function cannot be opened until it has been closed, since its address is fixed.
#[test]
fn a_device_is_closed_though_messages_have_keys_to_it_and_is_tried_until_it_opens() {
    let (fabric, folder) = (Fabric::new(), tempfile::tempdir().unwrap());
    let faults = folder.path().join("faults.toml");
    fs::write(&faults, "[[rule]]\naction = 'fatal-syndrome'\nopcode = 'read'\ndirection = 'in'\nnth = 30\n")
        .unwrap();
    let frail = sim(&fabric, &format!("name=frail,address=127.9.9.9,faults={}", faults.display()));
    let pair = Pair::new(with_sims(options(), &fabric, "client", 1), options().rail(frail));
    fs::remove_file(&faults).unwrap();

    // One is whole and not yet received, one is on its way in, and one on its way out.
    pair.client.send(&pair.to_server, &payload(1, 5000)).unwrap();
    pair.client.post(&pair.to_server, payload(2, LARGE)).unwrap();
    pair.server.post(&pair.to_client, payload(3, LARGE)).unwrap();
    wait_for(|| functions(&fabric).iter().all(|function| function.name != "frail"));
    wait_for(|| pair.client.status(&pair.to_server).unwrap()[0].probes > 2);
    assert!(pair.rail("rdma0").failures > 0 && pair.rail("rdma0").state != RailState::Up);

    fs::write(&faults, "[[rule]]\naction = 'duplicate'\nnth = 1\n").unwrap();
    assert!(*pair.client.receive().unwrap() == payload(3, LARGE));
    for (number, len) in [(1, 5000), (2, LARGE)] {
        assert!(*pair.server.receive().unwrap() == payload(number, len));
    }
    assert!(function(&fabric, "frail").link_up && pair.rail("rdma0").failures > 0);
}

#[test]
fn a_rail_that_is_removed_is_closed_at_once_and_can_be_added_again() {
    let fabric = Fabric::new();
    let only = sim(&fabric, "address=127.9.9.9");
    let pair = Pair::new(with_sims(options(), &fabric, "client", 1), options().rail(only.clone()));
    pair.client.send(&pair.to_server, &payload(1, LARGE)).unwrap();
    pair.server.remove_rail("rdma0").unwrap();
    pair.server.add_rail(only).unwrap();
    pair.client.send(&pair.to_server, &payload(2, LARGE)).unwrap();
    (1..=2).for_each(|number| assert!(*pair.server.receive().unwrap() == payload(number, LARGE)));
}
