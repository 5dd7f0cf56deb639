//! One end of the connection. It posts random requests, and works out as it does what must come of each.

use std::collections::VecDeque;
use std::ops::Range;

use bareverbs::testing::Fabric;
use bareverbs::{
    Access, Completion, CompletionQueue, Counters, Export, Operation, Payload, QpOptions, QueuePair, Region,
    Remote, Request,
};
use fastrand::Rng;

pub const REQUESTS: u32 = 48;
const LONGEST: usize = 5000;
/// Small, so that reads and writes overlap. The word for atomics follows it.
const AREA: usize = 8192;
const INLINE: usize = 64;

/// What a completion must say.
#[derive(Debug, PartialEq)]
struct Outcome {
    operation: Operation,
    immediate: Option<u32>,
    data: Vec<u8>,
}

impl Outcome {
    fn new(operation: Operation, data: &[u8]) -> Self {
        Self { operation, immediate: None, data: data.to_vec() }
    }

    fn of(completion: &Completion) -> Self {
        let (operation, fetched) = (completion.operation(), completion.fetched().map(u64::to_ne_bytes));
        let data = match operation {
            Operation::Read | Operation::Receive => completion.data(),
            _ => fetched.as_ref().map_or(&[][..], |word| word),
        };
        Self { immediate: completion.immediate(), ..Self::new(operation, data) }
    }
}

pub struct Side {
    pair: QueuePair,
    cq: CompletionQueue,
    region: Region,
    export: Export,
    random: Rng,
    /// Payloads are cut from this.
    noise: Vec<u8>,
    depth: usize,
    posted: u32,
    requests: VecDeque<(u64, Outcome)>,
    /// What reads that no fence has waited for are reading. A later write may overtake them.
    reading: Vec<Range<usize>>,
    /// What the peer's requests so far must bring about here.
    messages: VecDeque<Outcome>,
    area: Vec<u8>,
    word: u64,
    served: Counters,
    receives: usize,
}

impl Side {
    pub fn new(fabric: &Fabric, options: &QpOptions, mut random: Rng) -> Self {
        let domain = fabric.domain().unwrap();
        let (cq, region) = (domain.device().completion_queue(256).unwrap(), domain.region(AREA + 8).unwrap());
        let mut noise = vec![0; 2 * LONGEST];
        random.fill(&mut noise);
        Self {
            pair: domain.queue_pair(&cq, options).unwrap(),
            export: region.export(.., Access::READ | Access::WRITE | Access::ATOMIC).unwrap(),
            served: domain.device().counters().unwrap(),
            depth: random.usize(1..=32),
            cq,
            region,
            random,
            noise,
            posted: 0,
            requests: VecDeque::new(),
            reading: Vec::new(),
            messages: VecDeque::new(),
            area: vec![0; AREA],
            word: 0,
            receives: 0,
        }
    }

    pub fn meet(&mut self, peer: &Self) {
        self.pair.connect(&peer.pair.endpoint()).unwrap();
    }

    pub fn is_done(&self) -> bool {
        self.posted == REQUESTS && self.requests.is_empty() && self.messages.is_empty()
    }

    /// Posts and polls a little, and says whether anything happened.
    pub fn step(&mut self, peer: &mut Self) -> bool {
        let before = (self.posted, self.receives);
        for _ in 0..self.random.usize(1..8) {
            if self.posted < REQUESTS && self.requests.len() < self.depth {
                self.post_any(peer);
            }
        }
        // Receives come late, so that the peer often finds none.
        for _ in 0..self.random.usize(0..3).min(self.messages.len().saturating_sub(self.receives)) {
            self.offer_receive();
        }
        let mut moved = before != (self.posted, self.receives);
        while let Some(completion) = self.cq.poll() {
            self.check(&completion);
            moved = true;
        }
        moved
    }

    fn offer_receive(&mut self) {
        self.pair.receive(self.pair.domain().buffer(LONGEST).unwrap()).unwrap();
        self.receives += 1;
    }

    fn check(&mut self, completion: &Completion) {
        completion.check().unwrap();
        let expected = if matches!(completion.operation(), Operation::Receive | Operation::ReceiveWrite) {
            self.receives -= 1;
            self.messages.pop_front().expect("a message arrived twice")
        } else {
            let (id, outcome) = self.requests.pop_front().expect("a request completed twice");
            assert_eq!(completion.id(), id, "a request completed out of order");
            outcome
        };
        assert!(
            Outcome::of(completion) == expected,
            "{completion:?} is not the {:?} that was due",
            expected.operation
        );
    }

    /// Short, long, or beside a whole number of packets.
    fn length(&mut self) -> usize {
        match self.random.u8(0..3) {
            0 => self.random.usize(0..=INLINE),
            1 => (256 << self.random.u32(0..5)) + self.random.usize(0..3) - 1,
            _ => self.random.usize(0..=LONGEST),
        }
    }

    fn post_any(&mut self, peer: &mut Self) {
        let len = self.length();
        let at = self.random.usize(0..AREA - len);
        match self.random.u8(0..4) {
            0 => self.post_data(peer, len, None),
            1 => self.post_data(peer, len, Some(at)),
            2 => self.post_read(peer, at..at + len.max(1)),
            _ => self.post_atomic(peer),
        }
    }

    fn post<D: Payload>(&mut self, request: Request<'_, D>, outcome: Outcome) {
        self.posted += 1;
        self.requests.push_back((self.posted.into(), outcome));
        let signalled = self.random.bool() || self.posted == REQUESTS || self.requests.len() == self.depth;
        self.pair.post(request.id(self.posted.into()).signalled(signalled)).unwrap();
    }

    fn remote(&self, range: &Range<usize>) -> Remote {
        self.export.remote().slice(range.start as u64..range.end as u64).unwrap()
    }

    /// A write if it has a place to go, and otherwise a send.
    fn post_data(&mut self, peer: &mut Self, len: usize, place: Option<usize>) {
        let bytes = self.noise[self.random.usize(0..LONGEST)..][..len].to_vec();
        if len <= INLINE {
            return self.post_payload(peer, &bytes, &bytes, place);
        }
        let mut buffer = self.pair.domain().buffer(len).unwrap();
        buffer.copy_from_slice(&bytes);
        self.post_payload(peer, buffer, &bytes, place);
    }

    fn post_payload(&mut self, peer: &mut Self, payload: impl Payload, bytes: &[u8], place: Option<usize>) {
        let immediate = self.random.bool().then(|| self.random.u32(..));
        let (mut request, operation) = match place.map(|at| at..at + bytes.len()) {
            None => {
                peer.messages.push_back(Outcome { immediate, ..Outcome::new(Operation::Receive, bytes) });
                (Request::send(payload), Operation::Send)
            }
            Some(range) => {
                let notice = Outcome { immediate, ..Outcome::new(Operation::ReceiveWrite, &[]) };
                peer.messages.extend(immediate.map(|_| notice));
                peer.area[range.clone()].copy_from_slice(bytes);
                peer.served.writes_served += 1;
                let mut request = Request::write(payload, peer.remote(&range));
                if self.reading.iter().any(|read| read.start < range.end && range.start < read.end) {
                    self.reading.clear();
                    request = request.fence();
                }
                (request, Operation::Write)
            }
        };
        if let Some(immediate) = immediate {
            request = request.immediate(immediate);
        }
        self.post(request, Outcome::new(operation, &[]));
    }

    fn post_read(&mut self, peer: &mut Self, range: Range<usize>) {
        let request = Request::read(self.pair.domain().buffer(range.len()).unwrap(), peer.remote(&range));
        peer.served.reads_served += 1;
        self.reading.push(range.clone());
        self.post(request, Outcome::new(Operation::Read, &peer.area[range]));
    }

    /// Each depends on all before it, so one that is repeated, skipped or late spoils the rest.
    fn post_atomic(&mut self, peer: &mut Self) {
        let (result, word) = (self.pair.domain().buffer(8).unwrap(), peer.remote(&(AREA..AREA + 8)));
        let (old, operand) = (peer.word, self.random.u64(..));
        let (request, operation, new) = match self.random.bool() {
            true => {
                (Request::fetch_add(result, word, operand), Operation::FetchAdd, old.wrapping_add(operand))
            }
            false => (Request::compare_swap(result, word, old, operand), Operation::CompareSwap, operand),
        };
        peer.word = new;
        peer.served.atomics_served += 1;
        self.post(request, Outcome::new(operation, &old.to_ne_bytes()));
    }

    /// Checks that nothing more has come, and that memory and the device's counts are as the peer's requests imply.
    pub fn finish(&mut self) -> Counters {
        assert!(self.cq.poll().is_none(), "a completion came after the last");
        let mut found = vec![0; AREA + 8];
        self.region.read(0, &mut found).unwrap();
        assert!(found[..AREA] == self.area, "the writes left something else in memory");
        assert_eq!(found[AREA..], self.word.to_ne_bytes(), "the atomics left another value");
        let counters = self.pair.domain().device().counters().unwrap();
        let served = |it: &Counters| (it.writes_served, it.reads_served, it.atomics_served);
        assert_eq!(
            served(&counters),
            served(&self.served),
            "writes, reads and atomics that were carried out"
        );
        counters
    }
}
