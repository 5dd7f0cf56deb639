//! The server: a task for each client, and one shared receive queue for all.

use std::time::Duration;

use bareverbs::tokio::{Connection, Listener};
use tokio::task::JoinSet;

use crate::{Outcome, digest};

/// Stands for a disk, or another service.
const WORK: Duration = Duration::from_millis(2);

#[derive(Default)]
pub struct Tally {
    pub calls: usize,
    pub left: usize,
    pub died: usize,
    pub most_at_once: usize,
}

/// Serves until `clients` have come and gone.
pub async fn serve(mut listener: Listener, clients: usize) -> Outcome<Tally> {
    let (mut tally, mut sessions) = (Tally::default(), JoinSet::new());
    while tally.left + tally.died < clients {
        tokio::select! {
            incoming = listener.accept() => {
                let incoming = incoming?;
                if incoming.peer_data() != b"digest/1" {
                    incoming.reject("this server speaks digest/1");
                } else if let Ok(connection) = incoming.accept(b"") {
                    tally.most_at_once = tally.most_at_once.max(listener.connections());
                    sessions.spawn(async move {
                        let mut calls = 0;
                        (answer(&connection, &mut calls).await, calls)
                    });
                }
            }
            Some(session) = sessions.join_next() => {
                let (ending, calls) = session?;
                tally.calls += calls;
                *if ending.is_ok() { &mut tally.left } else { &mut tally.died } += 1;
            }
        }
    }
    listener.close().await;
    Ok(tally)
}

/// Answers calls until the client says goodbye. It is an error if the client dies, busy or idle.
async fn answer(client: &Connection, calls: &mut usize) -> bareverbs::Result<()> {
    while let Some(request) = client.receive().await? {
        tokio::time::sleep(WORK).await;
        let reply = digest(request.data());
        // Offer the buffer again before a send, which takes seconds if the client has died.
        drop(request);
        *calls += 1;
        // If this fails, the next receive says how the connection ended.
        _ = client.send(&reply).await;
    }
    Ok(())
}
