//! The thread that serves the event queues and watches the function's health. It sleeps between interrupts.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use hwmodel::eqe::{Eqe, EventType};

use super::caps::Capabilities;
use super::firmware::Firmware;
use super::function::Function;
use super::health::Watchdog;
use super::pages::FirmwarePages;
use super::queues::EventQueue;
use super::subscribers::{Subscribers, Topic};
use super::uar::UarPool;
use crate::error::{DeviceFailure, Error, Result};
use crate::sys::contain_panic;
use crate::sys::thread::spawn;

/// Room for an event from each of several thousand queues at once.
const LOG_ENTRIES: u8 = 12;

const ASYNC_TYPES: [EventType; 11] = [
    EventType::PAGE_REQUEST,
    EventType::PORT_CHANGE,
    EventType::COMM_EST,
    EventType::SQ_DRAINED,
    EventType::CQ_ERROR,
    EventType::WQ_CATAS_ERROR,
    EventType::WQ_INVAL_REQ_ERROR,
    EventType::WQ_ACCESS_ERROR,
    EventType::SRQ_CATAS_ERROR,
    EventType::SRQ_LAST_WQE,
    EventType::SRQ_RQ_LIMIT,
];

/// The function's event queues, being served. The drop ends the thread and destroys them.
pub(super) struct Events {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<Queues>>,
    completion_eqn: u8,
}

struct Shared {
    function: Arc<Function>,
    pages: Arc<FirmwarePages>,
    subscribers: Arc<Subscribers>,
    closing: AtomicBool,
}

struct Queues {
    asynchronous: EventQueue,
    completions: EventQueue,
}

impl Events {
    pub(super) fn start(firmware: &Firmware, capabilities: &Capabilities) -> Result<Self> {
        let commands = firmware.commands();
        // From a pool of its own, which goes when the queues do.
        let uar = Arc::new(UarPool::new(commands.clone(), capabilities).take()?);
        let log_entries = LOG_ENTRIES.min(capabilities.general.log_max_eq_sz());
        let create = |types| EventQueue::create(commands.clone(), uar.clone(), log_entries, types);
        // Page requests come last: once firmware can make them, someone must be there to answer.
        let mut queues = Queues { completions: create(&[])?, asynchronous: create(&ASYNC_TYPES)? };
        let completion_eqn = queues.completions.number();

        let shared = Arc::new(Shared {
            function: commands.function().clone(),
            pages: firmware.pages().clone(),
            subscribers: Arc::default(),
            closing: AtomicBool::new(false),
        });
        let server = shared.clone();
        let thread = spawn("bareverbs-event", move || {
            if server.serve(&mut queues).is_err() {
                server.subscribers.publish_failure();
            }
            server.function.log_failure();
            queues
        });
        Ok(Self {
            shared,
            thread: Some(thread.map_err(Error::system("start the event thread"))?),
            completion_eqn,
        })
    }

    pub(super) fn completion_eqn(&self) -> u8 {
        self.completion_eqn
    }

    pub(super) fn subscribers(&self) -> &Arc<Subscribers> {
        &self.shared.subscribers
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        self.shared.closing.store(true, Ordering::Release);
        self.shared.function.interrupt().signal();
        drop(self.thread.take().map(JoinHandle::join));
    }
}

impl Shared {
    /// Runs until the function closes or fails.
    fn serve(&self, queues: &mut Queues) -> Result<()> {
        let mut watchdog = Watchdog::new();
        while !self.closing.load(Ordering::Acquire) {
            self.function.check_alive()?;
            let until_next_look = watchdog.check(&self.function)?;
            let busy = queues.asynchronous.drain(|event| self.on_async(event))?
                | queues.completions.drain(|event| self.on_completion(event))?;
            // Sleep only after a pass that found nothing, and so left both queues armed.
            if !busy {
                self.function.interrupt().wait(until_next_look);
            }
        }
        Ok(())
    }

    fn on_async(&self, event: &Eqe) -> Result<()> {
        contain_panic(|| tracing::debug!(kind = %event.kind(), sub_type = event.sub_type(), "event"));
        match event.kind() {
            EventType::PAGE_REQUEST => self.pages.serve(event.pages_function(), event.pages()),
            kind if ASYNC_TYPES.contains(&kind) => self.subscribers.publish(Topic::Async, event),
            _ => return Err(self.unexpected(event)),
        }
        self.function.check_alive()
    }

    fn on_completion(&self, event: &Eqe) -> Result<()> {
        match event.kind() {
            EventType::COMP => {
                self.subscribers.publish(Topic::Completion(event.completion_cqn() & 0xff_ffff), event)
            }
            // A failed CQ may report to the queue that it names.
            EventType::CQ_ERROR => self.subscribers.publish(Topic::Async, event),
            _ => return Err(self.unexpected(event)),
        }
        Ok(())
    }

    fn unexpected(&self, event: &Eqe) -> Error {
        self.function
            .fail(DeviceFailure::BadEvent { detail: format!("type {} was never asked for", event.kind()) })
    }
}
