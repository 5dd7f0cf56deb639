//! A peer that lives is never reported dead, and one that has gone is.

mod absent;
mod busy;
mod resources;
mod stopped;

use std::time::Duration;

use bareverbs::{
    Completion, CompletionQueue, Connection, Endpoint, ProtectionDomain, QpOptions, QueuePair, Status,
};
use bareverbs_tests::DEADLINE;

/// Three times as long as [`usual`] queue pairs try.
const LONG: Duration = Duration::from_millis(1500);

/// What most programs have: eight tries of 67 ms.
fn usual() -> QpOptions {
    QpOptions::default().timeout(14).retries(7).send_depth(4).receive_depth(1)
}

/// One try of 4 ms, so that a single timeout fails the request.
fn impatient() -> QpOptions {
    usual().timeout(10).retries(0)
}

/// Queue pairs that complete on one queue.
struct Pairs {
    pairs: Vec<QueuePair>,
    cq: CompletionQueue,
}

impl Pairs {
    fn new(pd: &ProtectionDomain, count: usize, options: &QpOptions) -> Self {
        let cq = pd.device().completion_queue(8 * count as u32 + 4096).unwrap();
        Self { pairs: (0..count).map(|_| pd.queue_pair(&cq, options).unwrap()).collect(), cq }
    }

    fn between(near: &ProtectionDomain, far: &ProtectionDomain, count: usize, with: &QpOptions) -> [Self; 2] {
        let [mut near, mut far] = [near, far].map(|pd| Self::new(pd, count, with));
        for (near, far) in near.pairs.iter_mut().zip(&mut far.pairs) {
            near.connect(&far.endpoint()).unwrap();
            far.connect(&near.endpoint()).unwrap();
        }
        [near, far]
    }

    /// Connects to those of another process, which makes the same call.
    fn across(connection: &mut Connection, count: usize, options: &QpOptions) -> Self {
        let mut made = Self::new(&connection.domain().clone(), count, options);
        let ours: Vec<u8> = made.pairs.iter().flat_map(|pair| pair.endpoint().to_bytes()).collect();
        for (pair, theirs) in made.pairs.iter_mut().zip(swap(connection, &ours).chunks(Endpoint::BYTES)) {
            pair.connect(&Endpoint::from_bytes(theirs).unwrap()).unwrap();
        }
        swap(connection, b"ready");
        made
    }

    fn next(&mut self) -> Completion {
        self.cq.wait(DEADLINE).unwrap().expect("a completion within the deadline")
    }

    #[track_caller]
    fn expect(&mut self, count: usize, status: Status) {
        let others = (0..count).filter(|_| self.next().status() != status).count();
        assert_eq!(others, 0, "of {count} completions, so many were not {status:?}");
    }
}

/// Sends some bytes, and receives as many.
fn swap(connection: &mut Connection, ours: &[u8]) -> Vec<u8> {
    let [mut out, into] = [(); 2].map(|()| connection.domain().buffer(ours.len()).unwrap());
    out.set(ours).unwrap();
    connection.receive_with_id(into, 1).unwrap();
    connection.send(out).unwrap();
    let both = [(); 2].map(|()| connection.wait_timeout(DEADLINE * 4).unwrap().expect("the peer answers"));
    both.iter().find(|completion| completion.id() == 1).unwrap().data().to_vec()
}

fn timeouts(pd: &ProtectionDomain) -> u32 {
    pd.device().counters().unwrap().timeouts
}
