//! Many peers, and receivers that fall behind.

use std::sync::Arc;
use std::task::Poll;

use bareverbs::rails::{BondError, Cause};
use bareverbs::testing::Fabric;

use crate::support::{Pair, options, payload, poll_once, tcp, wait_for, with_sims};

#[test]
fn a_server_answers_all_its_peers_and_refuses_one_more_until_one_leaves() {
    const PEERS: usize = 64;
    let fabric = Fabric::new();
    let open = |side| with_sims(options().max_peers(PEERS).rail(tcp()), &fabric, side, 1).open().unwrap();
    let (server, clients) = (open("server"), ["a", "b", "c", "d"].map(open));
    let address = server.address().unwrap();
    let sessions: Vec<_> = clients
        .iter()
        .cycle()
        .take(PEERS)
        .map(|client| (client, client.connect_to(&address).unwrap()))
        .collect();
    for (number, (client, peer)) in sessions.iter().enumerate() {
        client.post(peer, payload(number, 20_000)).unwrap();
    }
    let mut heard = Vec::new();
    for _ in 0..PEERS {
        let message = server.receive().unwrap();
        assert!(!heard.contains(message.peer()));
        heard.push(message.peer().clone());
        server.post(message.peer(), message.to_vec()).unwrap();
    }
    for (client, _) in &sessions {
        let echo = client.receive().unwrap();
        let number = sessions.iter().position(|(_, peer)| peer == echo.peer()).unwrap();
        assert!(*echo == payload(number, 20_000));
    }

    let error = clients[0].connect_to(&address).unwrap_err();
    assert!(matches!(error, BondError::Ended { cause: Cause::Left, .. }), "{error}");
    let error = server.connect_to(&clients[0].address().unwrap()).unwrap_err();
    assert!(matches!(error, BondError::TooManyPeers { limit: PEERS, .. }), "{error}");
    clients[0].disconnect(&sessions[0].1).unwrap();
    assert!(matches!(server.receive(), Err(BondError::Ended { .. })));
    clients[0].send(&clients[0].connect_to(&address).unwrap(), b"room").unwrap();
}

#[test]
fn a_receiver_that_stands_still_holds_its_window_and_its_sender_waits() {
    // The first message of a pair has had one of the 64 credits.
    for (len, held, sims) in
        [(100, 63..=64, 2), (300_000, 3..=3, 2), (300_000, 3..=3, 0), (2 << 20, 1..=1, 1)]
    {
        let rails = if sims == 0 { options().rail(tcp()) } else { options() };
        let pair = Pair::sims(&Fabric::new(), rails.window(1 << 20), sims);
        let (message, mut posted) = (Arc::new(payload(1, len)), 0);
        let mut post = || {
            while let Poll::Ready(result) =
                poll_once(pair.client.post_async(&pair.to_server, message.clone()))
            {
                result.unwrap();
                posted += 1;
            }
            posted
        };
        wait_for(|| post() >= 64 + held.start());
        // By the time that this has crossed, so has whatever else could.
        pair.server.send(&pair.to_client, &payload(2, 600_000)).unwrap();
        let posted = post();
        assert!(held.contains(&(posted - 64)), "{posted} of {len} bytes");
        wait_for(|| Arc::strong_count(&message) <= 65);
        let rails = pair.rails();
        let taken: u64 = rails.iter().map(|rail| rail.received_bytes).sum();
        assert!(
            taken <= (held.end() * len) as u64 || rails.iter().any(|rail| rail.failures > 0),
            "{rails:?}"
        );
        (0..posted.min(8)).for_each(|_| assert!(*pair.server.receive().unwrap() == **message));
    }
}
