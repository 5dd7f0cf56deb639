//! The arithmetic behind fields, sequence numbers, timers and checksums.

use std::fmt::Debug;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use hwmodel::cmd::CreateQpIn;
use hwmodel::context::{PathMtu, Qpc};
use hwmodel::eqe::Eqe;
use hwmodel::roce::{Ipv4Header, ack_timeout, ipv4_checksum, rnr_delay};
use hwmodel::wqe::{ControlSegment, SendOpcode};
use hwmodel::{FieldValue, Gid, Layout, Mac, Mkey, Psn, Qpn, uar};
use quickcheck::{Arbitrary, Gen};

fn for_all<T: Arbitrary + Debug>(property: impl Fn(T) -> bool) {
    for seed in 0..2000 {
        let input = T::arbitrary(&mut Gen::from_size_and_seed(64, seed));
        assert!(property(input.clone()), "seed {seed}: {input:?}");
    }
}

#[test]
fn a_field_holds_its_value_and_leaves_other_bits_alone() {
    for_all(|(before, value, word, start, width): (u128, u64, bool, u8, u8)| {
        let start = usize::from(start % 64);
        let (offset, width) = (usize::from(word) * 64 + start, usize::from(width) % (64 - start) + 1);
        let (mask, shift) = ((1u128 << width) - 1, 128 - offset - width);
        let mut bytes = before.to_be_bytes();
        let read_before = u64::get(&bytes, offset, width);
        value.put(&mut bytes, offset, width);
        u128::from(read_before) == before >> shift & mask
            && u128::from_be_bytes(bytes) == before & !(mask << shift) | (u128::from(value) & mask) << shift
    });
}

#[test]
fn bits_count_from_the_most_significant_end() {
    let mut control = ControlSegment::new();
    control.set_wqe_index(0x1234).set_opcode(SendOpcode::SEND).set_qpn(Qpn(0xab_cdef)).set_ds(3);
    assert_eq!(control.as_bytes()[..8], [0, 0x12, 0x34, 0x0a, 0xab, 0xcd, 0xef, 3]);
}

#[test]
fn a_signed_field_keeps_its_sign() {
    for_all(|pages: i32| Eqe::new().set_pages(pages).pages() == pages);
}

#[test]
fn a_short_prefix_reads_as_zero_and_a_long_one_is_cut() {
    assert_eq!(ControlSegment::from_prefix(&[0, 0x12]).wqe_index(), 0x1200);
    assert_eq!(ControlSegment::from_prefix(&[7; 100]).as_bytes(), [7; 16]);
}

#[test]
fn exactly_the_reserved_bits_are_found() {
    let undeclared = |bit: usize, from| {
        let mut qpc = Qpc::new();
        qpc.0[bit / 8] = 0x80 >> (bit % 8);
        qpc.first_undeclared_bit(from)
    };
    // Linux's qpc has reserved_at_10[2] between st and isolate_vl_tc.
    assert_eq!([0xf, 0x10, 0x11, 0x12].map(|bit| undeclared(bit, 0)), [None, Some(0x10), Some(0x11), None]);
    assert_eq!(undeclared(0x10, 0x11), None);
    let full = Qpc::from_prefix(&[0xff; size_of::<Qpc>()]);
    assert_eq!([0x8, 0xf, 0x11].map(|from| full.first_undeclared_bit(from)), [0x10, 0x10, 0x11].map(Some));
    assert_eq!(CreateQpIn::new().set_input_qpn(u32::MAX).set_ece(u32::MAX).first_undeclared_bit(0), None);
}

#[test]
fn debug_shows_only_fields_that_are_set() {
    let shown = format!("{:?}", ControlSegment::new().set_opcode(SendOpcode(0x7f)).set_ds(2));
    assert_eq!(shown, "ControlSegment { opcode: 0x7f, ds: 2 }");
    assert_eq!(SendOpcode::RDMA_READ.to_string(), "RDMA_READ");
}

#[test]
fn sequence_numbers_wrap_at_24_bits() {
    let last = Psn::new(0xff_ffff);
    assert_eq!((last.plus(1), Psn::new(0).previous(), Psn::new(1 << 24)), (Psn::new(0), last, Psn::new(0)));
    assert!(last.is_before(Psn::new(0)) && !last.is_before(last));
    assert!(last.is_before(last.plus(1 << 23)) && !last.is_before(last.plus((1 << 23) + 1)));
    for_all(|(start, packets): (u32, u32)| {
        let (start, packets) = (Psn::new(start), packets % ((1 << 23) - 1) + 1);
        let end = start.plus(packets);
        end.since(start) == packets && start.is_before(end) && !end.is_before(start)
    });
}

#[test]
fn rnr_timer_codes_follow_the_infiniband_table() {
    let micros = [
        655_360, 10, 20, 30, 40, 60, 80, 120, 160, 240, 320, 480, 640, 960, 1280, 1920, 2560, 3840, 5120,
        7680, 10_240, 15_360, 20_480, 30_720, 40_960, 61_440, 81_920, 122_880, 163_840, 245_760, 327_680,
        491_520,
    ];
    assert_eq!(std::array::from_fn(|code| rnr_delay(code as u8).as_micros()), micros);
}

#[test]
fn timeout_and_mtu_codes_are_powers_of_two() {
    assert_eq!((ack_timeout(0), ack_timeout(14)), (None, Some(Duration::from_nanos(67_108_864))));
    assert_eq!([0, 1, 5, 6].map(|code| PathMtu(code).bytes()), [None, Some(256), Some(4096), None]);
}

#[test]
fn the_ipv4_checksum_makes_a_header_sum_to_all_ones() {
    let known = [0x45, 0, 0, 0x73, 0, 0, 0x40, 0, 0x40, 0x11, 0, 0, 192, 168, 0, 1, 192, 168, 0, 199];
    assert_eq!(ipv4_checksum(Ipv4Header(known).word_sum()), 0xb861);
    assert_eq!(ipv4_checksum(0x1_ffff), 0xfffe, "folding the carry makes another");
    for_all(|bytes: Vec<u8>| {
        let mut header = Ipv4Header::from_prefix(&bytes);
        let check = ipv4_checksum(header.set_check(0).word_sum());
        header.set_check(check).word_sum().is_multiple_of(0xffff)
    });
}

#[test]
fn addresses_and_keys_survive_their_encodings() {
    for_all(|(ip, index, variant): (Ipv4Addr, u32, u8)| {
        let (mac, key) = (Mac::from_ipv4(ip), Mkey::new(index >> 8, variant));
        mac.to_ipv4() == Some(ip)
            && Mac::from_parts(mac.parts().0, mac.parts().1) == mac
            && Gid::from(IpAddr::V4(ip)).to_ip() == ip
            && (key.index(), key.variant()) == (index >> 8, variant)
    });
    assert_eq!(Mac([0xb8, 0x59, 0x9f, 1, 2, 3]).to_ipv4(), None);
    assert_eq!(uar::eq_update_word(0x12, 0xff34_5678), 0x1234_5678);
}
