//! Failures that other multi-rail systems have met in the field.

use super::{HUB, MS, SECOND, World, assert_near, limits};
use crate::rails::protocol::{Limits, STRIPE};
use crate::rails::{BondError, Cause, RailState};

#[test]
fn a_flapping_rail_carries_nothing_until_a_probe_passes_and_then_gets_its_share() {
    let mut world = World::new(4, 1);
    for flap in 1..=5 {
        world.send(0, 8, 4 * STRIPE);
        world.run(MS / 2);
        world.cable(1, 2, false);
        let carried = world.status(1)[2].received_bytes;
        world.settle(10 * MS);
        world.send(0, 8, 4 * STRIPE);
        world.cable(1, 2, true);
        assert!(world.run_until(MS, |world| world.status(1)[2].state == RailState::Up));
        let rail = &world.status(1)[2];
        assert_eq!((rail.received_bytes, rail.failures, rail.joins), (carried, flap, flap + 1));
        world.settle(SECOND);
    }
    assert_near(&world.shares(16, 4 * STRIPE), &[0.33, 0.33, 0.0, 0.33]);
    world.run(4 * SECOND);
    assert_near(&world.shares(16, 4 * STRIPE), &[0.25; 4]);
    assert_near(&world.shares(400, 100), &[0.25; 4]);
}

#[test]
fn silence_and_false_or_lost_events_delay_nothing_for_long() {
    for (down_event, false_up_event) in [(false, false), (true, true), (true, false)] {
        let mut world = World::new(2, 1);
        world.send(0, 100, 100);
        world.send(0, 10, 3 * STRIPE);
        world.black_hole(0, true);
        if down_event {
            world.port_event(HUB, 0, false);
        }
        if false_up_event {
            world.run(MS);
            world.port_event(HUB, 0, true);
        }
        world.settle(limits().timeout + 10 * MS);
        world.run(5 * SECOND);
        assert!(world.network().lost > 0 && world.status(0)[0].joins == 1);
        world.black_hole(0, false);
        assert!(world.run_until(2 * SECOND, World::all_up));
        assert_near(&world.shares(100, 100), &[0.5; 2]);
    }
}

#[test]
fn a_rail_that_is_down_for_two_days_is_probed_rarely_and_rejoins() {
    let quick = Limits { probe_interval: 30 * SECOND, deadline: 99 * SECOND, ..limits() };
    let mut world = World::with_limits(2, &[Limits { timeout: quick.timeout + 30 * SECOND, ..quick }, quick]);
    // With the other rail drained, neither end can tell the other.
    world.alter(1, 0, |rail| rail.draining = true);
    world.run(MS);
    world.black_hole(1, true);
    let noticed = [0, 1].map(|flow| {
        assert!(world.run_until(99 * SECOND, |world| world.status(flow)[1].failures == 1));
        world.now()
    });
    assert!((noticed[1] - noticed[0]).abs_diff(30 * SECOND) < SECOND);
    world.alter(1, 0, |rail| rail.draining = false);
    world.run(48 * 3600 * SECOND);
    assert!((5700..5800).contains(&world.status(0)[1].probes), "{:?}", world.status(0));
    world.black_hole(1, false);
    assert!(world.run_until(31 * SECOND, World::all_up));
    assert_near(&world.shares(100, 100), &[0.5; 2]);
}

#[test]
fn a_cut_at_any_moment_neither_loses_nor_repeats() {
    for moment in ["before delivery", "before the acknowledgement", "before the receiver polls", "mid-stripe"]
    {
        let mut world = World::new(2, 2);
        world.receiving[HUB] = moment != "before the receiver polls";
        for flow in [0, 2] {
            world.send(flow, 10, 100);
            world.send(flow, 1, 300 * STRIPE);
            world.send(flow, 10, 100);
        }
        match moment {
            "before delivery" => {}
            "before the acknowledgement" => {
                world.network().wires[0].deaf = [false, true, true];
                world.run(MS / 10);
            }
            _ => world.run(9 * MS),
        }
        world.black_hole(0, true);
        world.run(100 * MS);
        world.receiving[HUB] = true;
        world.settle(SECOND);
        let resends: u64 = (0..4).map(|flow| world.status(flow)[0].resends).sum();
        assert!(resends > 0 && [0, 2].map(|flow| world.flows[flow].delivered) == [21; 2], "{moment}");
    }
}

#[test]
fn a_bad_length_or_key_costs_no_rail_its_health() {
    let mut world = World::with_limits(2, &[Limits { max_message: STRIPE as u64, ..limits() }; 2]);
    let refusal = world.nodes[1].has_room(&world.flows[0].peer, STRIPE + 1).unwrap_err();
    assert!(matches!(refusal, BondError::TooLong { .. }));
    world.run(SECOND);
    assert!(world.status(0).iter().all(|rail| (rail.health, rail.resends, rail.sent_bytes) == (100, 0, 0)));

    world.network().spoils_keys = true;
    world.send(0, 1, STRIPE);
    world.settle(SECOND);
    let copied: u64 = world.status(0).iter().map(|rail| rail.sent_bytes).sum();
    assert_eq!(copied, STRIPE as u64);
    world.run(3 * SECOND);
    assert!(world.all_up());
    assert!((0..2).flat_map(|flow| world.status(flow)).all(|rail| rail.failures == 0));
}

#[test]
fn with_every_rail_down_sends_wait_until_the_deadline() {
    let mut world = World::new(2, 1);
    (0..2).for_each(|wire| world.cable(1, wire, false));
    world.send(0, 3, 100);
    world.run(limits().deadline - 2 * SECOND);
    assert_eq!(world.flows[0].delivered, 0);
    world.black_hole(1, false);
    world.settle(2 * SECOND);

    world.cable(1, 1, false);
    world.send(0, 3, 100);
    world.run(limits().deadline - MS);
    let peer = world.flows[0].peer.clone();
    assert!(!peer.has_taken(6).unwrap());
    world.run(2 * SECOND);
    assert!(matches!(peer.has_taken(6), Err(BondError::DeliveryUnknown { messages: 3, .. })));
    assert_eq!(world.departures, [Cause::Unreachable(limits().deadline); 2]);
}

#[test]
fn a_late_stripe_changes_its_target_only_without_the_fence() {
    for unfenced in [false, true] {
        let mut world = World::new(2, 1);
        world.network().unfenced = unfenced;
        world.send(0, 1, 4 * STRIPE);
        assert!(world.run_until(MS, |world| world.network().allocated > 0));
        world.network().wires[1].delay = SECOND;
        world.settle(100 * MS);
        let target = world.last_target.clone().unwrap();
        target.borrow_mut().fill(0xaa);
        world.run(2 * SECOND);
        assert!(world.network().late_stripes > 0);
        assert_eq!(target.borrow().iter().any(|&byte| byte != 0xaa), unfenced);
    }
}
