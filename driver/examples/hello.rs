//! Run `hello` in one terminal, and `hello ADDRESS` in another, with the address that the first prints.

use std::net::TcpListener;

use bareverbs::{Access, Device, Remote};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let domain = Device::open_default()?.protection_domain()?;

    if let Some(server) = std::env::args().nth(1) {
        let mut peer = domain.connect(server, b"")?;
        let noticeboard = Remote::from_bytes(peer.peer_data())?;

        // The buffer moves into the queue, and comes back with the completion.
        peer.read(domain.buffer(14)?, noticeboard)?;
        println!("read: {}", str::from_utf8(peer.wait()?.data())?);

        peer.send(b"hello, server")?;
        peer.wait()?;
    } else {
        // The client reads this with no help from the program that owns it.
        let noticeboard = domain.region(14)?;
        noticeboard.write(0, b"hello, client!")?;
        let grant = noticeboard.export(.., Access::READ)?;

        let listener = TcpListener::bind("127.0.0.1:0")?;
        println!("listening on {}", listener.local_addr()?);
        let mut peer = domain.accept(&listener, &grant.remote().to_bytes())?;

        peer.receive(domain.buffer(64)?)?;
        println!("received: {}", str::from_utf8(peer.wait()?.data())?);
    }
    Ok(())
}
