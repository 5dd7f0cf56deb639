//! Receive-side scaling: the hash that spreads flows over a table of queues.

use hwmodel::cmd::{HashField, HashFunction, Tirc};
use hwmodel::cqe::FrameCqe;

use super::headers::{Headers, Transport};

/// Hashes those of the TIR's fields that the frame has, and notes in the completion which they were.
pub(super) fn hash(tir: &Tirc, headers: &Headers<'_>, cqe: &mut FrameCqe) {
    let select = tir.rx_hash_field_selector_outer();
    let mut input = Vec::<u8>::new();
    let mut add = |fields: [HashField; 2], pair: [&[u8]; 2]| {
        let chosen = fields.map(|field| select.selected_fields() & field.0 != 0);
        if tir.rx_hash_symmetric() && chosen == [true; 2] {
            // What ethtool calls symmetric-or-xor, and later kernels report of these cards.
            input.extend(pair[0].iter().zip(pair[1]).map(|(a, b)| a | b));
            input.extend(pair[0].iter().zip(pair[1]).map(|(a, b)| a ^ b));
        } else {
            input.extend(
                pair.into_iter().zip(chosen).filter(|&(_, chosen)| chosen).flat_map(|(bytes, _)| bytes),
            );
        }
        chosen != [false; 2]
    };
    if let Some((source, destination)) = headers.addresses()
        && (source.len() == 16) == select.ipv6()
        && add([HashField::SRC_IP, HashField::DST_IP], [source, destination])
    {
        cqe.set_hashed_ip(1 + u8::from(select.ipv6()));
    }
    if let Some(transport) = headers.transport
        && matches!(transport, Transport::Udp(_)) == select.udp()
        && let (source, destination) = transport.ports()
        && add(
            [HashField::L4_SPORT, HashField::L4_DPORT],
            [&source.to_be_bytes(), &destination.to_be_bytes()],
        )
    {
        cqe.set_hashed_l4(1 + u8::from(select.udp()));
    }
    cqe.set_rss_hash(match tir.rx_hash_fn() {
        HashFunction::TOEPLITZ => toeplitz(&tir.rx_hash_toeplitz_key(), &input),
        HashFunction::INVERTED_XOR8 => input.iter().fold(0u8, |hash, byte| hash ^ byte).reverse_bits().into(),
        _ => 0,
    });
}

/// For each set bit of the input, adds the 32 bits of the key that start at the same place.
fn toeplitz(key: &[u8; 40], input: &[u8]) -> u32 {
    let mut hash = 0;
    for (&byte, window) in input.iter().zip(key.windows(5)) {
        let window = window.iter().fold(0u64, |bits, &byte| bits << 8 | u64::from(byte));
        (0..8).filter(|bit| byte << bit & 0x80 != 0).for_each(|bit| hash ^= (window >> (8 - bit)) as u32);
    }
    hash
}
