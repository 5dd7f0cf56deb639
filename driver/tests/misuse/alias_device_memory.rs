use bareverbs::{Buffer, QueuePair, Region, Remote};

fn read_into_borrowed_memory(pair: &mut QueuePair, buffer: &mut Buffer, remote: Remote) {
    pair.read(buffer, remote).unwrap();
}

fn borrow_what_peers_may_write(region: &Region) -> &[u8] {
    region
}

fn duplicate_a_buffer(buffer: &Buffer) -> Buffer {
    *buffer
}

fn main() {}
