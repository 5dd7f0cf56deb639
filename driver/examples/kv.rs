//! A key-value table that clients read with one-sided reads. The server's program sees only the puts.
//!
//! It runs a server, a client that puts and some that get, each on a thread and a function of its own.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use bareverbs::{Access, Buffer, Connection, Device, HubOptions, Listener, Notice, Region, Remote, Request};

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

const SLOTS: usize = 256;
const READERS: usize = 3;
const KEYS: u64 = 100;
const ROUNDS: u64 = 10;
const PATIENCE: Duration = Duration::from_secs(30);

type Value = [u64; 6];

/// A key, its value and a checksum. A read can overlap a put and see part of each, which the checksum shows.
/// An empty slot is all zeros, so no key is zero.
#[derive(Clone, Copy)]
struct Slot([u64; 8]);

impl Slot {
    const BYTES: usize = size_of::<Self>();

    fn new(key: u64, value: Value) -> Self {
        let [a, b, c, d, e, f] = value;
        let sum = value.iter().fold(mix(key), |sum, word| mix(sum ^ word));
        Self([key, a, b, c, d, e, f, sum])
    }

    /// `None` if the bytes are no whole slot.
    fn parse(bytes: &[u8]) -> Option<Self> {
        let words: Vec<u64> = bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect();
        Some(Self(words.try_into().ok()?)).filter(|slot| slot.0 == Self::new(slot.key(), slot.value()).0)
    }

    fn to_bytes(self) -> Vec<u8> {
        self.0.into_iter().flat_map(u64::to_le_bytes).collect()
    }

    fn key(&self) -> u64 {
        self.0[0]
    }

    fn value(&self) -> Value {
        std::array::from_fn(|index| self.0[index + 1])
    }
}

fn mix(word: u64) -> u64 {
    word.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29)
}

/// The offsets at which a key may be, in order.
fn places(key: u64) -> impl Iterator<Item = usize> {
    (0..SLOTS).map(move |step| (mix(key) as usize % SLOTS + step) % SLOTS * Slot::BYTES)
}

fn store(table: &Region, slot: Slot) -> Outcome {
    for offset in places(slot.key()) {
        let mut key = [0; 8];
        table.read(offset, &mut key)?;
        if [0, slot.key()].contains(&u64::from_le_bytes(key)) {
            return Ok(table.write(offset, &slot.to_bytes())?);
        }
    }
    Err("the table is full".into())
}

/// Serves until `clients` have left. Returns how many messages the program had to handle.
fn serve(mut listener: Listener, table: &Region, mut clients: usize) -> Outcome<usize> {
    let grant = table.export(.., Access::READ)?;
    let mut messages = 0;
    while clients > 0 {
        match listener.wait(PATIENCE)?.ok_or("the clients have fallen silent")? {
            Notice::Applied(applicant) => _ = listener.accept(applicant, &grant.remote().to_bytes()),
            Notice::Received(client, put) => {
                messages += 1;
                let slot = Slot::parse(put.data()).filter(|slot| slot.key() != 0);
                let stored = slot.is_some_and(|slot| store(table, slot).is_ok());
                if listener.queue_pair(client).is_none_or(|pair| pair.send(&[u8::from(stored)]).is_err()) {
                    listener.abort(client);
                }
            }
            Notice::Left(..) => clients -= 1,
            _ => {}
        }
    }
    Ok(messages)
}

struct Client {
    server: Connection,
    table: Remote,
    /// Away while it is posted.
    buffer: Option<Buffer>,
}

impl Client {
    fn connect(address: SocketAddr) -> Outcome<Self> {
        let domain = Device::open_default()?.protection_domain()?;
        let server = domain.connect(address, b"")?;
        let table = Remote::from_bytes(server.peer_data())?;
        Ok(Self { server, table, buffer: Some(domain.buffer(Slot::BYTES)?) })
    }

    fn buffer(&mut self) -> Outcome<Buffer> {
        let mut buffer = self.buffer.take().ok_or("an earlier request failed")?;
        buffer.set_len(Slot::BYTES)?;
        Ok(buffer)
    }

    fn put(&mut self, key: u64, value: Value) -> Outcome {
        let answer = self.buffer()?;
        self.server.receive(answer)?;
        // The answer may complete before the send, and then keeps until the wait.
        self.server.post_and_wait(Request::send(&Slot::new(key, value).to_bytes()))?;
        self.buffer = self.server.wait()?.into_buffer();
        if self.buffer.as_deref() == Some(&[1]) { Ok(()) } else { Err("the server refused a put".into()) }
    }

    fn get(&mut self, key: u64) -> Outcome<Option<Value>> {
        for offset in places(key) {
            let slot = loop {
                let target = self.buffer()?;
                let read = Request::read(target, self.table.slice(offset as u64..)?);
                self.buffer = self.server.post_and_wait(read)?.into_buffer();
                if let Some(slot) = self.buffer.as_deref().and_then(Slot::parse) {
                    break slot;
                }
            };
            match slot.key() {
                0 => break,
                found if found == key => return Ok(Some(slot.value())),
                _ => {}
            }
        }
        Ok(None)
    }
}

fn value_of(key: u64, round: u64) -> Value {
    std::array::from_fn(|index| round + key * index as u64)
}

fn write_rounds(address: SocketAddr) -> Outcome {
    let mut client = Client::connect(address)?;
    for round in 1..=ROUNDS {
        (1..=KEYS).try_for_each(|key| client.put(key, value_of(key, round)))?;
    }
    Ok(client.server.disconnect(PATIENCE).map(drop)?)
}

/// Reads every key over and over, and once more after the last put. Returns how many gets that took.
fn read_rounds(address: SocketAddr, written: &AtomicBool) -> Outcome<u64> {
    let (mut client, mut gets, mut last_pass) = (Client::connect(address)?, 0, false);
    while !last_pass {
        last_pass = written.load(Ordering::Acquire);
        for key in 1..=KEYS {
            let value = client.get(key)?;
            let round = if last_pass { Some(ROUNDS) } else { value.map(|value| value[0]) };
            assert_eq!(value, round.map(|round| value_of(key, round)));
        }
        assert_eq!(client.get(KEYS + 1)?, None);
        gets += KEYS + 1;
    }
    client.server.disconnect(PATIENCE)?;
    Ok(gets)
}

fn main() -> Outcome {
    let domain = Device::open_default()?.protection_domain()?;
    let table = domain.region(SLOTS * Slot::BYTES)?;
    let options = HubOptions::default().max_connections(16);
    let listener = Listener::bind(&domain, "127.0.0.1:0", &domain.pool(16, Slot::BYTES)?, &options)?;
    let (address, written) = (listener.local_addr(), AtomicBool::new(false));
    thread::scope(|scope| {
        let server = scope.spawn(|| serve(listener, &table, READERS + 1));
        let readers = [(); READERS].map(|()| scope.spawn(|| read_rounds(address, &written)));
        let wrote = write_rounds(address);
        written.store(true, Ordering::Release);
        wrote?;
        let gets =
            readers.into_iter().map(|reader| reader.join().expect("no panic")).sum::<Outcome<u64>>()?;
        let messages = server.join().expect("no panic")?;
        println!("table: puts={} gets={gets} messages={messages}", KEYS * ROUNDS);
        Ok(())
    })
}
