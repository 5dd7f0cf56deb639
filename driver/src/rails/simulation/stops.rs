//! Processes that are stopped, or do not get the processor.

use super::{HUB, MS, SECOND, World, limits};
use crate::rails::Cause;
use crate::rails::protocol::STRIPE;

#[test]
fn a_stop_at_either_end_or_both_costs_no_rail_anything() {
    for nodes in [&[HUB][..], &[1], &[HUB, 1]] {
        for (rails, len) in [(1, 100), (3, 100), (1, 4 * STRIPE), (3, 4 * STRIPE)] {
            let mut world = World::new(rails, 1);
            // The rails do not all answer at once when it goes on.
            world.network().wires[0].delay = 5 * MS;
            for time in [1500 * MS, limits().timeout, 20 * SECOND] {
                (0..2).for_each(|flow| world.send(flow, 20, len));
                world.act();
                world.stop(nodes, time);
                world.settle(SECOND);
            }
            let rails = [world.status(0), world.status(1)].concat();
            assert!(rails.iter().all(|rail| (rail.failures, rail.resends) == (0, 0)), "{nodes:?}: {rails:?}");
        }
    }
}

#[test]
fn a_peer_that_stays_stopped_is_given_up_at_the_deadline() {
    let mut world = World::new(2, 1);
    world.stopped[HUB] = Some(Vec::new());
    world.send(0, 1, 100);
    world.run(limits().deadline);
    assert!(world.departures.is_empty());
    world.run(2 * limits().timeout);
    assert_eq!(world.departures, [Cause::Unreachable(limits().deadline)]);
}

#[test]
fn the_time_for_which_a_bond_was_stopped_does_not_count_towards_the_deadline() {
    let mut world = World::new(1, 1);
    world.cable(1, 0, false);
    (0..2).for_each(|flow| world.send(flow, 1, 100));
    world.run(SECOND);
    world.stop(&[HUB, 1], 2 * limits().deadline);
    world.cable(1, 0, true);
    world.settle(2 * SECOND);
}
