//! Firmware that hangs, or is slow, on one rail of two.

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use bareverbs::rails::RailState;
use bareverbs::testing::Fabric;

use crate::support::{
    LARGE, PATIENCE, Pair, after_the_first_read, function, options, payload, sim, wait_for,
};

/// Runs `test` with a `fault` in the first rail of either end, counted from its first read.
/// The device's own timeout never comes.
fn at_each_end(fault: &str, test: fn(&Fabric, &Pair)) {
    let cases = ["client", "server"].map(|frail| {
        let (fault, (done, finished)) = (fault.to_owned(), mpsc::channel());
        thread::spawn(move || {
            let (fabric, plan) = (Fabric::new(), after_the_first_read(&fault));
            let [client, server] = ["client", "server"].map(|side| {
                let fault = if side == frail {
                    format!(",timeout=3600s,faults={}", plan.path().display())
                } else {
                    String::new()
                };
                let options = options().timeout(Duration::from_millis(100));
                options.rail(sim(&fabric, &format!("name={side}0{fault}"))).rail(sim(&fabric, "eth"))
            });
            // Closing the bonds is part of the test.
            let pair = Pair::new(client, server);
            pair.pull_over("rdma0");
            test(&fabric, &pair);
            drop(pair);
            done.send(())
        });
        (frail, finished)
    });
    for (frail, finished) in cases {
        finished.recv_timeout(PATIENCE).unwrap_or_else(|error| panic!("{fault} at the {frail}: {error}"));
    }
}

/// Whether the first rail has had to copy a large message, or has been given up.
fn is_impaired(pair: &Pair) -> bool {
    let rail = pair.client.status(&pair.to_server).unwrap().remove(0);
    rail.sent_bytes > 0 || rail.failures > 0
}

/// Message numbers, until 20 have followed the one that showed the fault. A busy machine can put that off.
fn past_the_fault(pair: &Pair) -> impl Iterator<Item = usize> {
    let mut after = 0;
    (0..).take_while(move |_| {
        after += usize::from(after > 0 || is_impaired(pair));
        after <= 20
    })
}

fn lend_messages(_: &Fabric, pair: &Pair) {
    for number in past_the_fault(pair) {
        pair.client.send(&pair.to_server, &payload(number, LARGE)).unwrap();
        assert!(*pair.server.receive().unwrap() == payload(number, LARGE));
    }
}

fn post_messages(_: &Fabric, pair: &Pair) {
    for number in past_the_fault(pair) {
        pair.client.post(&pair.to_server, payload(number, LARGE)).unwrap();
        pair.client.flush(&pair.to_server).unwrap();
        assert!(*pair.server.receive().unwrap() == payload(number, LARGE));
    }
}

#[test]
fn a_hung_registration_holds_up_no_message() {
    for fault in ["command-timeout@create_mkey:3", "command-timeout@destroy_mkey:3"] {
        at_each_end(fault, lend_messages);
        at_each_end(fault, post_messages);
    }
}

#[test]
fn slow_firmware_is_not_waited_for() {
    at_each_end("slow-firmware:600s@create_mkey:3", post_messages);
}

#[test]
fn a_hung_command_for_a_link_holds_up_no_other_rail() {
    for command in ["to_rst_qp", "destroy_qp", "create_qp", "init2rtr_qp", "rtr2rts_qp"] {
        at_each_end(&format!("command-timeout@{command}"), |fabric, pair| {
            let dialled = || pair.client.status(&pair.to_server).unwrap().remove(0);
            let probes = dialled().probes;
            [false, true].into_iter().for_each(|up| function(fabric, "server0").set_link(up).unwrap());
            wait_for(|| dialled().probes > probes);
            pair.streaming(|| (0..3).for_each(|_| pair.sees_traffic_on("rdma1")));
            assert_ne!(dialled().state, RailState::Up);
        });
    }
}

#[test]
fn a_rail_that_cannot_be_fenced_holds_up_no_message() {
    at_each_end("command-timeout@to_rst_qp", |fabric, pair| {
        pair.streaming(|| {
            pair.sees_traffic_on("rdma0");
            function(fabric, "client0").set_link(false).unwrap();
            wait_for(|| pair.rail("rdma0").failures > 0);
            (0..3).for_each(|_| pair.sees_traffic_on("rdma1"));
        });
    });
}

#[test]
fn a_rail_is_removed_though_its_teardown_hangs() {
    for command in ["destroy_cq", "dealloc_pd", "teardown_hca"] {
        at_each_end(&format!("command-timeout@{command}"), |fabric, pair| {
            pair.streaming(|| {
                for (bond, name) in [(&pair.client, "name=client0"), (&pair.server, "name=server0")] {
                    bond.remove_rail("rdma0").unwrap();
                    bond.add_rail(sim(fabric, name)).unwrap();
                }
                pair.sees_traffic_on("rdma0");
            });
        });
    }
}

#[test]
fn a_message_is_its_owners_again_after_a_flush() {
    let pair = Pair::sims(&Fabric::new(), options(), 2);
    let message = Arc::new(payload(1, LARGE));
    for _ in 0..50 {
        pair.client.post(&pair.to_server, message.clone()).unwrap();
        pair.client.flush(&pair.to_server).unwrap();
        assert_eq!(Arc::strong_count(&message), 1);
        pair.server.receive().unwrap();
    }
}
