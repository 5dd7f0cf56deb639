//! The program's own code that a bond calls: its logger, and the wakers of its tasks.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::task::{Context, Wake, Waker};
use std::thread;

use bareverbs::rails::{Bond, BondError, Cause};
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

use crate::support::{LARGE, PATIENCE, Pair, options, payload, poll_once, tcp, wait_for};

static SPRUNG: AtomicBool = AtomicBool::new(false);

/// Panics when a bond's own thread warns about the rail `trap`.
struct Trap;

impl Subscriber for Trap {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        *metadata.level() == Level::WARN
    }

    fn event(&self, event: &Event<'_>) {
        if thread::current().name() == Some("bareverbs-bond") && format!("{event:?}").contains("\"trap\"") {
            SPRUNG.store(true, Relaxed);
            panic!("the logger fails");
        }
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

struct OnWake<F>(F);

impl<F: Fn()> Wake for OnWake<F> {
    fn wake(self: Arc<Self>) {
        self.0();
    }
}

/// Leaves with the bond a waker that runs `on_wake`.
fn leave_waker(bond: &Bond, on_wake: impl Fn() + Send + Sync + 'static) {
    let waker = Waker::from(Arc::new(OnWake(on_wake)));
    assert!(std::pin::pin!(bond.receive_async()).poll(&mut Context::from_waker(&waker)).is_pending());
}

fn tcp_pair() -> Pair {
    Pair::new(options().rail(tcp()), options().rail(tcp()))
}

#[test]
fn a_logger_that_panics_ends_the_sessions_and_leaves_the_bond_working() {
    tracing::subscriber::set_global_default(Trap).unwrap();
    let rails = options().timeout(PATIENCE).rail(tcp()).rail(tcp().name("trap"));
    let Pair { client, server, to_server, to_client } = Pair::new(rails.clone(), rails);
    wait_for(|| client.status(&to_server).unwrap().iter().all(|rail| rail.joins > 0));
    client.remove_rail("trap").unwrap();
    wait_for(|| SPRUNG.load(Relaxed));

    // Nobody is calling the server, so only its thread can answer.
    let again = client.connect(server.primary_address().unwrap()).unwrap();
    client.send(&again, &payload(1, LARGE)).unwrap();
    let error = server.receive().unwrap_err();
    assert!(matches!(error, BondError::Ended { peer, cause: Cause::Panicked, .. } if peer == to_client));
    assert!(*server.receive().unwrap() == payload(1, LARGE));
}

#[test]
fn a_waker_that_panics_harms_no_other() {
    let (pair, (woken, wakes)) = (tcp_pair(), mpsc::channel());
    leave_waker(&pair.server, || panic!("the executor has gone"));
    leave_waker(&pair.server, move || _ = woken.send(()));
    leave_waker(&pair.server, || panic!("the executor has gone"));
    pair.client.post_copy(&pair.to_server, b"wake").unwrap();
    wakes.recv_timeout(PATIENCE).unwrap();
    pair.client.flush(&pair.to_server).unwrap();
    assert_eq!(&*pair.server.receive().unwrap(), b"wake");
}

#[test]
fn a_waker_may_call_its_bond_and_drop_it() {
    /// Reports the end of the drop.
    struct Task(Option<Bond>, mpsc::Sender<()>);
    impl Drop for Task {
        fn drop(&mut self) {
            drop(self.0.take());
            _ = self.1.send(());
        }
    }
    let (Pair { client, server, to_server, .. }, (dropped, drops)) = (tcp_pair(), mpsc::channel());
    let task = Arc::new(Task(Some(server), dropped));
    let own = task.clone();
    leave_waker(task.0.as_ref().unwrap(), move || {
        wait_for(|| Arc::strong_count(&own) == 1);
        _ = poll_once(own.0.as_ref().unwrap().receive_async());
    });
    drop(task);
    // The server may have been woken and dropped already.
    _ = client.post_copy(&to_server, b"wake");
    drops.recv_timeout(PATIENCE).unwrap();
    assert!(matches!(client.receive(), Err(BondError::Ended { cause: Cause::Left, .. })));
}
