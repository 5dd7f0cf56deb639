use bareverbs::{Buffer, QueuePair, Remote, Request};

fn change_what_is_being_sent(pair: &mut QueuePair, mut buffer: Buffer) {
    pair.send(buffer).unwrap();
    buffer[0] = 1;
}

fn look_at_what_is_being_received(pair: &mut QueuePair, buffer: Buffer) -> u8 {
    pair.receive(buffer).unwrap();
    buffer[0]
}

fn keep_a_slice_across_the_post(pair: &mut QueuePair, buffer: Buffer, remote: Remote) -> u8 {
    let bytes: &[u8] = &buffer;
    pair.batch().post(Request::read(buffer, remote)).unwrap();
    bytes[0]
}

fn main() {}
