//! Either end of librdmacm's `rping`, which may be on any RoCE host or under `bareverbs run`.
//!
//! `rping ADDRESS:PORT` is the client of `rping -s`, and `rping --listen ADDRESS:PORT` the server of one `rping -c`.
//! Their port is 7174. The server reads the client's text, and writes it back.

use std::time::Duration;

use bareverbs::{
    Access, Connector, Device, HubOptions, Listener, Notice, Operation, ProtectionDomain, Remote,
};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const PINGS: usize = 10;
/// The size of the other end's buffers, unless it is given `-S`.
const TEXT_BYTES: usize = 64;
/// Every message is an address, a key and a length. The server's only say "go on".
const MESSAGE_BYTES: usize = 16;

fn to_message(remote: Remote) -> Vec<u8> {
    [&remote.address().to_be_bytes()[..], &remote.key().to_be_bytes(), &(remote.len() as u32).to_be_bytes()]
        .concat()
}

fn from_message(message: &[u8]) -> Result<Remote> {
    let message = u128::from_be_bytes(message.try_into()?);
    Ok(Remote::new((message >> 64) as u64, (message as u32).into(), (message >> 32) as u32))
}

fn client(domain: &ProtectionDomain, server: &str) -> Result {
    let mut peer = Connector::new(domain).rdma_cm().connect(server)?;
    let (source, sink) = (domain.region(TEXT_BYTES)?, domain.region(TEXT_BYTES)?);
    let grants = [source.export(.., Access::READ)?, sink.export(.., Access::WRITE)?];
    for number in 0..PINGS {
        let (text, mut echo) = (format!("{:.<63}\0", format!("rdma-ping-{number}: ")), [0; TEXT_BYTES]);
        source.write(0, text.as_bytes())?;
        for grant in &grants {
            peer.receive(domain.buffer(MESSAGE_BYTES)?)?;
            peer.send(&to_message(grant.remote())[..])?;
            while peer.wait()?.operation() != Operation::Receive {}
        }
        sink.read(0, &mut echo)?;
        if echo != text.as_bytes() {
            return Err("the server wrote back other bytes".into());
        }
        println!("ping data: {}", text.trim_end_matches('\0'));
    }
    peer.disconnect(Duration::from_secs(30))?;
    Ok(())
}

fn server(domain: &ProtectionDomain, address: &str) -> Result {
    let options = HubOptions::default().rdma_cm().max_connections(1);
    let mut listener = Listener::bind(domain, address, &domain.pool(2, MESSAGE_BYTES)?, &options)?;
    println!("listening on {}", listener.local_addr());
    let mut text = None;
    while let Some(notice) = listener.wait(Duration::MAX)? {
        match notice {
            Notice::Applied(client) => _ = listener.accept(client, b""),
            Notice::Received(client, message) => {
                let (remote, Some(pair)) = (from_message(message.data())?, listener.queue_pair(client))
                else {
                    continue;
                };
                match text.take() {
                    None => pair.read(domain.buffer(remote.len().min(1 << 16) as usize)?, remote)?,
                    Some(text) => pair.write(text, remote)?,
                }
            }
            Notice::Completed(client, done) if done.is_ok() && done.operation() != Operation::Send => {
                if done.operation() == Operation::Read {
                    text = done.into_buffer();
                }
                listener.queue_pair(client).map(|pair| pair.send(&[0; MESSAGE_BYTES])).transpose()?;
            }
            Notice::Left(_, why) => {
                println!("{why}");
                break;
            }
            _ => {}
        }
    }
    Ok(())
}

fn main() -> Result {
    let domain = Device::open_default()?.protection_domain()?;
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [option, address] if option == "--listen" => server(&domain, address),
        [address] => client(&domain, address),
        _ => Err("usage: rping [--listen] ADDRESS:PORT".into()),
    }
}
