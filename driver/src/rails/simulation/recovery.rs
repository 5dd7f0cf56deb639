//! Rails that come back as something else, or that only seem to work.

use super::{HUB, MS, SECOND, World, limits};
use crate::rails::Cause;
use crate::rails::protocol::frame::EAGER_LIMIT;
use crate::rails::protocol::{Limits, STRIPE};

#[test]
fn the_only_rail_can_be_replaced_at_either_end() {
    for node in [HUB, 1] {
        let mut world = World::new(1, 1);
        (0..2).for_each(|flow| world.send(flow, 3, 2 * STRIPE));
        world.run(MS / 2);
        world.remove_rail(node, 0);
        world.run(SECOND);
        assert!(!world.is_settled());
        world.add_rail(node, 0);
        world.settle(2 * SECOND);
    }
}

#[test]
fn a_stranger_at_the_address_of_one_rail_does_not_end_the_session() {
    let mut world = World::new(2, 2);
    let rail = world.rail(HUB, 1).unwrap().id;
    world.black_hole(1, true);
    world.run(2 * SECOND);
    world.network().rails[rail as usize].0 = 2;
    world.nodes[2].change_rails(|rails| rails.truncate(1));
    world.black_hole(1, false);
    let probes = world.status(0)[1].probes;
    world.run(5 * SECOND);
    assert!(world.departures.is_empty() && world.status(0)[1].probes > probes);
    world.send(0, 3, 100);
    world.settle(SECOND);
}

#[test]
fn rails_that_pass_probes_and_lose_data_end_the_session_at_the_deadline() {
    for len in [EAGER_LIMIT, STRIPE] {
        let mut world = World::new(2, 1);
        world.network().wires[0].longest = 1500;
        world.send(0, 20, len);
        world.settle(SECOND);
        world.run(2 * limits().deadline);

        world.network().wires[1].longest = 1500;
        world.send(0, 3, len);
        world.run(limits().deadline);
        assert!(world.departures.is_empty() && world.status(0)[1].joins > 10);
        world.run(limits().deadline + SECOND);
        assert!(world.departures.contains(&Cause::Unreachable(limits().deadline)), "{len} bytes");
        assert!(world.flows[0].peer.has_taken(21).is_err());
    }
}

#[test]
fn an_idle_rail_heals_by_the_second_however_rarely_it_is_probed() {
    let mut world = World::with_limits(2, &[Limits { probe_interval: 10 * SECOND, ..limits() }; 2]);
    for _ in 0..4 {
        world.cable(1, 0, false);
        world.cable(1, 0, true);
        world.run(MS);
    }
    assert_eq!(world.status(0)[0].health, 20);
    world.run(11 * SECOND);
    assert_eq!(world.status(0)[0].health, 100);
}

#[test]
fn a_short_cut_of_the_only_rail_is_a_short_pause() {
    // The ends that hear of it, in the order in which they hear that it is over.
    for nodes in [&[HUB][..], &[1], &[HUB, 1], &[1, HUB]] {
        let mut world = World::with_limits(1, &[Limits { timeout: 250 * MS, ..limits() }; 2]);
        nodes.iter().for_each(|&node| world.cable(node, 0, false));
        world.send(0, 3, 100);
        for &node in nodes {
            world.run(50 * MS / nodes.len() as u32);
            world.port_event(node, 0, true);
        }
        world.black_hole(0, false);
        world.try_settle(15 * MS).unwrap_or_else(|why| panic!("{nodes:?}: {why}"));
    }
}
