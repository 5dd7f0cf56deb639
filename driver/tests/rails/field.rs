//! Failures that other multi-rail systems have met in the field, between functions whose first rail crosses a switch.

use std::collections::HashMap;

use bareverbs::rails::{BondError, BondOptions, RailState};
use bareverbs::testing::Fabric;

use crate::support::{
    LARGE, PATIENCE, Pair, after_the_first_read, function, options, payload, sim, wait_for,
};
use crate::switch::{ADDRESS, Fate, Frame, KEY, SERVER, Switch};

const CLIENT: u8 = 2;
const STRIPE: usize = 128 << 10;

struct Site {
    switch: Switch,
    clients: Fabric,
    server: Fabric,
    /// Where the second rails meet.
    spare: Fabric,
}

impl Site {
    fn new() -> Self {
        Self { switch: Switch::new(), clients: Fabric::new(), server: Fabric::new(), spare: Fabric::new() }
    }

    fn one_rail(&self, options: BondOptions, host: u8) -> BondOptions {
        options.rail(self.switch.rail(if host == SERVER { &self.server } else { &self.clients }, host))
    }

    fn two_rails(&self, host: u8) -> BondOptions {
        self.one_rail(options(), host).rail(sim(&self.spare, "eth"))
    }

    fn pair(&self) -> Pair {
        Pair::new(self.two_rails(CLIENT), self.two_rails(SERVER))
    }
}

/// The hole always ends with no event, which is what a lost link-up event amounts to.
#[test]
fn a_black_hole_is_left_and_rejoined_whatever_the_port_says() {
    let site = Site::new();
    let pair = site.pair();
    let dialled = || pair.client.status(&pair.to_server).unwrap().remove(0);
    pair.streaming(|| {
        for false_up_event in [false, true] {
            pair.sees_traffic_on("rdma0");
            site.switch.set_fault(|_| Fate::Lose);
            if false_up_event {
                [false, true]
                    .into_iter()
                    .for_each(|up| function(&site.server, "host1").set_link(up).unwrap());
            }
            wait_for(|| dialled().state != RailState::Up && pair.rail("rdma0").state != RailState::Up);
            let (before, carried) = (dialled(), pair.rail("rdma0").received_bytes);
            pair.client.flush(&pair.to_server).unwrap();
            wait_for(|| dialled().probes > before.probes);
            pair.sees_traffic_on("rdma1");
            assert!(site.switch.fired() > 0 && before.failures > 0);
            assert_eq!((dialled().joins, pair.rail("rdma0").received_bytes), (before.joins, carried));
            site.switch.mend();
        }
        pair.sees_traffic_on("rdma0");
    });
}

/// Two clients each send ten short messages, one of 300 stripes and ten more. The rail is cut at the first frame
/// that meets `trigger`. From then on, the frames that meet `lost` are lost. Gives the count of resends.
fn cut(mut trigger: impl FnMut(&Frame) -> bool + Send + 'static, lost: fn(&Frame) -> bool) -> u64 {
    let site = Site::new();
    let server = site.two_rails(SERVER).open().unwrap();
    let clients = [CLIENT, CLIENT + 1].map(|host| {
        let client = site.two_rails(host).open().unwrap();
        // So that the first rail is sure to have what is cut.
        client.drain_rail("rdma1", true).unwrap();
        let peer = client.connect_to(&server.address().unwrap()).unwrap();
        wait_for(|| client.status(&peer).unwrap()[0].state == RailState::Up);
        (client, peer)
    });
    let mut is_cut = false;
    site.switch.set_fault(move |frame| {
        is_cut = is_cut || trigger(frame);
        if is_cut && lost(frame) { Fate::Lose } else { Fate::Pass }
    });
    let message = |number| payload(number, if number == 10 { 300 * STRIPE } else { 1000 });
    for (client, peer) in &clients {
        (0..=20).for_each(|number| client.post(peer, message(number)).unwrap());
    }
    wait_for(|| site.switch.fired() > 0);
    for (client, peer) in &clients {
        wait_for(|| client.status(peer).unwrap()[0].failures > 0);
        client.drain_rail("rdma1", false).unwrap();
    }

    #[expect(clippy::mutable_key_type, reason = "a peer is hashed by its number, which never changes")]
    let mut counts = HashMap::new();
    for _ in 0..2 * 21 {
        let got = server.receive().unwrap();
        let count = counts.entry(got.peer().clone()).or_insert(0);
        assert!(*got == message(*count), "message {count} is wrong");
        *count += 1;
    }
    let mut rails: Vec<_> = counts.keys().map(|peer| server.status(peer).unwrap().remove(0)).collect();
    for (client, peer) in &clients {
        client.send(peer, b"last").unwrap();
        assert_eq!(&*server.receive().unwrap(), b"last");
        rails.push(client.status(peer).unwrap().remove(0));
    }
    rails.iter().map(|rail| rail.resends).sum()
}

#[test]
fn a_cut_before_delivery_loses_nothing() {
    assert!(cut(Frame::is_long, |_| true) > 0);
}

/// The receipts may come over the other rail in time, and then nothing goes again.
#[test]
fn a_cut_before_the_acknowledgement_repeats_nothing() {
    cut(Frame::is_long, |frame| frame.is_from(SERVER));
}

/// By the first read, the server's bond has ten messages that its application has not asked for.
#[test]
fn a_cut_before_the_receiver_polls_repeats_nothing() {
    assert!(cut(Frame::is_read_request, |_| true) > 0);
}

#[test]
fn a_cut_within_a_long_message_loses_nothing() {
    let mut responses = 0;
    let trigger = move |frame: &Frame| {
        responses += usize::from(frame.is_read_response());
        responses == 200
    };
    assert!(cut(trigger, |_| true) > 0);
}

#[track_caller]
fn assert_healthy(pair: &Pair) {
    let rails = [pair.rails(), pair.client.status(&pair.to_server).unwrap()].concat();
    assert!(rails.iter().all(|rail| (rail.health, rail.failures) == (100, 0)), "{rails:?}");
}

/// A caller has no key to get wrong. What it can get wrong is the length, and the handle of the peer.
#[test]
fn a_bad_post_is_one_error_and_costs_no_rail_anything() {
    let pair = Pair::sims(&Fabric::new(), options().timeout(PATIENCE).max_message(LARGE as u64), 2);
    let error = pair.client.post(&pair.to_server, vec![0; LARGE + 1]).unwrap_err();
    assert!(matches!(error, BondError::TooLong { .. }), "{error}");
    let error = pair.client.send(&pair.to_client, &payload(1, LARGE)).unwrap_err();
    assert!(matches!(error, BondError::UnknownPeer(_)), "{error}");

    pair.client.flush(&pair.to_server).unwrap();
    pair.client.send(&pair.to_server, b"next").unwrap();
    assert_eq!(&*pair.server.receive().unwrap(), b"next");
    assert_eq!(pair.rails().iter().map(|rail| rail.received_bytes).sum::<u64>(), 4);
    assert!(pair.client.status(&pair.to_server).unwrap().iter().all(|rail| rail.resends == 0));
    assert_healthy(&pair);
}

#[test]
fn a_read_that_the_device_refuses_is_not_tried_again_and_costs_no_health() {
    for field in [KEY, ADDRESS] {
        let site = Site::new();
        let [client, server] = [CLIENT, SERVER].map(|host| site.one_rail(options().timeout(PATIENCE), host));
        let pair = Pair::new(client, server);
        site.switch
            .set_fault(move |frame| if frame.is_read_request() { Fate::Spoil(field) } else { Fate::Pass });
        let message = payload(1, 20_000);
        pair.client.send(&pair.to_server, &message).unwrap();
        assert!(*pair.server.receive().unwrap() == message);
        let rail = pair.client.status(&pair.to_server).unwrap().remove(0);
        assert_eq!(
            (site.switch.fired(), rail.sent_bytes),
            (1, 20_000),
            "it is asked for once, and then copied"
        );
        assert_healthy(&pair);
    }
}

#[test]
fn a_stripe_that_was_held_back_does_not_touch_its_target() {
    let site = Site::new();
    let pair = site.pair();
    site.switch.set_fault(|frame| if frame.is_read_response() { Fate::Hold } else { Fate::Pass });
    pair.client.drain_rail("rdma1", true).unwrap();
    pair.client.post(&pair.to_server, payload(1, LARGE)).unwrap();
    wait_for(|| site.switch.fired() > 0);
    pair.client.drain_rail("rdma1", false).unwrap();
    pair.client.drain_rail("rdma0", true).unwrap();
    let first = pair.server.receive().unwrap();
    assert!(*first == payload(1, LARGE) && pair.rail("rdma0").resends > 0);
    let target = first.as_ptr();
    drop(first);

    pair.client.send(&pair.to_server, &payload(2, LARGE)).unwrap();
    let second = pair.server.receive().unwrap();
    assert_eq!(second.as_ptr(), target);
    let refused = || {
        let counters = function(&site.server, "host1").stats().unwrap().counters;
        counters.into_iter().find(|(name, _)| name == "dropped_frames").unwrap().1
    };
    let before = refused();
    site.switch.mend();
    wait_for(|| refused() >= before + site.switch.fired() as u64);
    assert!(*second == payload(2, LARGE));
}

#[test]
fn a_message_leaves_the_pages_that_a_queue_pair_cannot_be_kept_from() {
    let plan = after_the_first_read("command-timeout@to_rst_qp");
    let server = Fabric::new().options(&format!("timeout=3600s,faults={}", plan.path().display()));
    let site = Site { server, ..Site::new() };
    let pair = site.pair();
    let target = pair.pull_over("rdma0");

    site.switch.set_fault(|frame| if frame.is_read_response() { Fate::Hold } else { Fate::Pass });
    pair.client.drain_rail("rdma1", true).unwrap();
    wait_for(|| pair.rail("rdma1").state == RailState::Drained);
    pair.client.post(&pair.to_server, payload(1, LARGE)).unwrap();
    wait_for(|| site.switch.fired() > 0);
    pair.client.drain_rail("rdma1", false).unwrap();
    for number in 1..=3 {
        let message = pair.server.receive().unwrap();
        assert!(*message == payload(number, LARGE) && message.as_ptr() != target);
        drop(message);
        site.switch.mend();
        pair.client.post(&pair.to_server, payload(number + 1, LARGE)).unwrap();
    }
}
