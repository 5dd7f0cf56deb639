use bareverbs::{Buffer, QueuePair, Request, raw};

fn receive_into_a_buffer_that_is_kept(pair: &mut QueuePair, buffer: &Buffer) {
    pair.receive_raw(0, &[buffer.segment()]).unwrap();
}

fn send_from_a_buffer_that_is_kept(pair: &mut QueuePair, buffer: &Buffer) {
    pair.post_raw(Request::send(raw::Data::Gather(&[buffer.segment()]))).unwrap();
}

fn main() {}
