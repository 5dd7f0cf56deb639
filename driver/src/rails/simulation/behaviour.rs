//! Choice of rail, flow control, and peers that leave or talk nonsense.

use std::time::Duration;

use super::{HUB, MS, SECOND, World, assert_near, limits};
use crate::rails::protocol::frame::{Frame, Receipt, Stripe};
use crate::rails::protocol::net::{Event, LinkId};
use crate::rails::protocol::{CREDITS, Protocol, STRIPE};
use crate::rails::simulation::wires::Plug;
use crate::rails::{Cause, RailState};

const MIB: usize = 1 << 20;

#[test]
fn unequal_rails_get_shares_to_match() {
    let mut world = World::new(2, 1);
    world.network().wires[1].bytes_per_second = 1e8;
    let start = world.now();
    assert_near(&world.shares(50, MIB), &[0.833, 0.167]);
    let rate = (50 * MIB) as f64 / (world.now() - start).as_secs_f64();
    assert!(rate > 0.9 * 6e8, "{rate}");
}

#[test]
fn priority_weight_distance_and_draining_steer_traffic() {
    let mut world = World::new(3, 1);
    world.alter(HUB, 2, |rail| rail.priority = 1);
    world.alter(1, 0, |rail| rail.weight = 3);
    world.run(MS);
    for (count, len) in [(200, 100), (10, MIB)] {
        assert_near(&world.shares(count, len), &[0.75, 0.25, 0.0]);
    }
    world.alter(1, 0, |rail| rail.weight = 1);
    world.network().wires[0].distance = 21;
    assert_near(&world.shares(10, 100), &[0.0, 1.0, 0.0]);
    assert!(world.shares(64, 100)[0] > 0.0, "a far rail helps once the near one is out of credits");

    (0..2).for_each(|wire| world.alter(HUB, wire, |rail| rail.draining = true));
    world.run(MS);
    assert_near(&world.shares(10, MIB), &[0.0, 0.0, 1.0]);
    assert_eq!(world.status(0)[0].state, RailState::Drained);
}

#[test]
fn a_link_that_goes_down_pauses_delivery_briefly() {
    for (event, longest) in [(true, 10 * MS), (false, limits().timeout + 10 * MS)] {
        let mut world = World::new(4, 1);
        world.send(0, 40, MIB);
        world.run(5 * MS);
        world.longest_pause = Duration::ZERO;
        if event {
            world.cable(1, 0, false)
        } else {
            world.black_hole(0, true)
        }
        world.settle(SECOND);
        assert!(
            world.status(1)[0].resends > 0 && world.longest_pause <= longest,
            "{:?}",
            world.longest_pause
        );
    }
}

#[test]
fn a_slow_receiver_holds_a_bounded_amount() {
    for (count, len, taken) in [(500, 100, CREDITS), (30, MIB, 4)] {
        let mut world = World::new(2, 1);
        world.receiving[HUB] = false;
        world.send(0, count, len);
        world.run(2 * limits().deadline);
        let peer = &world.flows[0].peer;
        assert!(peer.has_taken(taken).unwrap() && !peer.has_taken(taken + 1).unwrap());
        assert!(peer.posted() == count as u64 || peer.posted() == taken + CREDITS);
        assert!(world.network().allocated as u64 <= limits().window);
        world.receiving[HUB] = true;
        world.settle(SECOND);
    }
}

#[test]
fn a_restarted_peer_is_not_taken_for_the_old_one() {
    let mut world = World::new(2, 1);
    let rails = world.nodes[HUB].advert().rails.clone();
    world.network().kill(HUB);
    world.nodes[HUB] = Protocol::new(Plug(world.network.clone()), 99 << 32, limits());
    world.nodes[HUB].change_rails(|own| *own = rails);
    world.send(0, 3, 100);
    world.run(SECOND);
    assert!(world.flows[0].peer.has_taken(1).is_err());
    assert_eq!((world.flows[0].delivered, &world.departures[..]), (0, &[Cause::Left][..]));
}

#[test]
fn a_peer_that_breaks_the_rules_loses_its_session() {
    let fair = Receipt::default();
    let offences = [
        (Receipt { taken: 1, ..fair }, Frame::Ack),
        (Receipt { seen: 99, ..fair }, Frame::Ack),
        (fair, Frame::Small { sequence: CREDITS, bytes: b"" }),
        (fair, Frame::Small { sequence: u64::MAX, bytes: b"" }),
        (fair, Frame::Small { sequence: 0, bytes: &[0; 5000] }),
        (fair, Frame::Large { sequence: 0, len: usize::MAX, keys: Vec::new() }),
        (fair, Frame::Chunk { sequence: 0, offset: 0, bytes: b"x" }),
        (fair, Frame::Fetch(Stripe { sequence: 0, offset: usize::MAX, len: STRIPE })),
    ];
    for (receipt, frame) in offences {
        let mut world = World::new(1, 1);
        if matches!(frame, Frame::Fetch(_)) {
            world.send(1, 1, STRIPE);
            world.act();
        }
        let mut bytes = Vec::new();
        let body = frame.write(receipt, &mut bytes);
        bytes.extend(body);
        (0..bytes.len()).for_each(|len| drop(Frame::parse(&bytes[..len])));
        world.nodes[HUB].handle(Event::Frame(LinkId { rail: 0, serial: 1 }, bytes[..].into()));
        world.run(SECOND);
        assert!(
            matches!(world.departures[..], [Cause::Misbehaved(_), Cause::Left]),
            "{frame:?}: {:?}",
            world.departures
        );
    }
}
