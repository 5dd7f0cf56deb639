//! Random traffic under random cuts, black holes, delays and reconfiguration.

use std::time::Duration;

use fastrand::Rng;

use super::{Flow, HUB, MS, SECOND, World, limits};
use crate::rails::protocol::frame::EAGER_LIMIT;
use crate::rails::protocol::{Limits, STRIPE};

/// Two ends that have both replaced every rail cannot find each other, so only one side replaces its first.
fn disturb(world: &mut World, rng: &mut Rng, hub_replaces_all: bool) {
    let (node, wire) = (rng.usize(..world.nodes.len()), rng.usize(..world.network().wires.len()));
    let (on, number) = (rng.bool(), rng.u8(1..4));
    match rng.u8(..12) {
        0 => world.cable(node, wire, on),
        1 => world.black_hole(wire, on),
        2 => world.network().wires[wire].deaf[node] = on,
        3 => world.port_event(node, wire, on),
        4 => world.network().wires[wire].delay = Duration::from_micros(10 << rng.u32(..14)),
        5 => world.alter(node, wire, |rail| rail.draining = on),
        6 => world.alter(node, wire, |rail| (rail.weight, rail.priority) = (number, on.into())),
        7 if world.rail(node, wire).is_none() => world.add_rail(node, wire),
        7 if wire > 0 || (node == HUB) == hub_replaces_all => world.remove_rail(node, wire),
        8 => world.receiving[node] = on,
        9 => world.network().spoils_keys = on && number == 1,
        _ => world.cable(node, wire, true),
    }
}

/// The numbers of resends, shortcuts and detours, if all went well.
fn run(seed: u64, keep_duplicates: bool) -> Result<[u64; 3], String> {
    let mut rng = Rng::with_seed(seed);
    let (rails, limits) = (rng.usize(1..=4), Limits { window: 1 << rng.u32(14..22), ..limits() });
    let mut world = World::with_limits(rails, &vec![limits; rng.usize(2..=3)]);
    for wire in &mut world.network().wires {
        (wire.copies, wire.bytes_per_second) = (rng.u8(..4) == 0, 5e7 * f64::from(rng.u8(1..=10)));
    }
    if keep_duplicates {
        world.nodes.iter_mut().for_each(|node| node.keep_duplicates());
    }
    for _ in 0..20 {
        let flow = rng.usize(..world.flows.len());
        (world.flows[flow].awaited, world.waiting) = (rng.bool(), rng.bool());
        match rng.u8(..16) {
            0 => world.send(flow, rng.usize(50..80), 8),
            1..4 => world.send(flow, 1, rng.usize(..3 * STRIPE)),
            4..8 => world.send(flow, 2, EAGER_LIMIT + rng.usize(..2)),
            // Those under 25 bytes can go with no header.
            8..12 => (0..rng.usize(..24)).for_each(|_| world.send(flow, 1, rng.usize(..28))),
            _ => world.send(flow, rng.usize(..6), rng.usize(..100)),
        }
        world.run(Duration::from_micros(1 << rng.u32(..9)));
        if rng.bool() {
            let Flow { from, ref peer, .. } = world.flows[flow];
            world.nodes[from].hurry(peer, peer.posted());
        }
        disturb(&mut world, &mut rng, seed.is_multiple_of(2));
        world.run(Duration::from_micros(1 << rng.u32(..18)));
    }

    world.receiving = [true; 3];
    for wire in 0..rails {
        world.black_hole(wire, false);
        world.network().wires[wire].delay = MS / 100;
        for node in 0..world.nodes.len() {
            if world.rail(node, wire).is_none() {
                world.add_rail(node, wire);
            }
            world.alter(node, wire, |rail| rail.draining = false);
        }
    }
    world.try_settle(10 * SECOND)?;
    let links = rails * world.flows.len();
    if !world.run_until(10 * SECOND, |world| world.all_up() && world.network().open_links() == links) {
        return Err("a rail did not come back, or a link was left open".into());
    }
    world.try_settle(MS)?;
    let resends = (0..world.flows.len()).flat_map(|flow| world.status(flow)).map(|rail| rail.resends).sum();
    Ok([resends, world.shortcuts, world.detours])
}

#[test]
fn every_message_arrives_once_and_in_order() {
    let seeds = std::env::var("BAREVERBS_RAIL_SEEDS").map_or(1000, |count| count.parse().unwrap());
    let [resends, shortcuts, detours] = (0..seeds)
        .map(|seed| run(seed, false).unwrap_or_else(|why| panic!("seed {seed}: {why}")))
        .fold([0; 3], |sums, counts| std::array::from_fn(|index| sums[index] + counts[index]));
    println!("{resends} resends, {shortcuts} shortcuts, {detours} detours");
    assert!(resends > seeds, "the faults caused only {resends} resends");
    assert!(shortcuts > seeds, "only {shortcuts} bare frames took the shortcut");
    assert!(detours > seeds / 10, "only {detours} bare frames were turned back from the shortcut");
}

#[test]
fn without_duplicate_suppression_the_check_fails() {
    let failure = (0..1000).find_map(|seed| run(seed, true).err());
    assert!(failure.is_some_and(|why| why.contains("is wrong")));
}
