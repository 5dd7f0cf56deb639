//! Which queues get a frame: flow tables, hashes and transport domains.

use hwmodel::cmd::*;

use super::interface::*;
use super::packet::*;

/// The key and the vectors of Microsoft's "Verifying the RSS Hash Calculation".
const KEY: [u8; 40] = *b"\x6d\x5a\x56\xda\x25\x5b\x0e\xc2\x41\x67\x25\x3d\x43\xa3\x8f\xb0\xd0\xca\x2b\xcb\
    \xae\x7b\x30\xb4\x77\xcb\x2d\xa3\x80\x30\xf2\x0c\x6a\x42\xb7\x3b\xbe\xac\x01\xfa";
/// Source, destination, and the hashes without and with the ports.
const VECTORS: [(&str, &str, [u32; 2]); 7] = [
    ("66.9.149.187:2794", "161.142.100.80:1766", [0x323e_8fc2, 0x51cc_c178]),
    ("199.92.111.2:14230", "65.69.140.83:4739", [0xd718_262a, 0xc626_b0ea]),
    ("24.19.198.95:12898", "12.22.207.184:38024", [0xd2d0_a5de, 0x5c2b_394a]),
    ("38.27.205.30:48228", "209.142.163.6:2217", [0x8298_9176, 0xafc7_327f]),
    ("153.39.163.191:44251", "202.188.127.2:1303", [0x5d18_09c5, 0x10e8_28a2]),
    ("[3ffe:2501:200:1fff::7]:2794", "[3ffe:2501:200:3::1]:1766", [0x2cc1_8cd5, 0x4020_7d3d]),
    ("[3ffe:501:8::260:97ff:fe40:efab]:14230", "[ff02::1]:4739", [0x0f0c_461c, 0xdde5_1bbf]),
];
const ADDRESSES: u32 = 0b11;
const PORTS: u32 = 0b1100;

/// Spreads the packet's kind over the four queues, and returns their table.
fn spread(a: &mut Interface, packet: &Packet, fields: u32, symmetric: bool) -> u32 {
    let rqtn = a.rqt(4, &{ a.rqns }).unwrap();
    let mut select = *HashFields::new().set_ipv6(packet.source.is_ipv6()).set_udp(packet.protocol == UDP);
    let mut context = *Tirc::new().set_disp_type(Dispatch::INDIRECT).set_indirect_table(rqtn);
    context
        .set_rx_hash_fn(HashFunction::TOEPLITZ)
        .set_rx_hash_toeplitz_key(KEY)
        .set_rx_hash_symmetric(symmetric);
    let tirn = a.tir(*context.set_rx_hash_field_selector_outer(*select.set_selected_fields(fields)));
    a.forward_to(&[tir(tirn)]);
    rqtn
}

/// The hash, its type and the queue.
fn hash(a: &mut Interface, packet: &Packet) -> (u32, u8, u32) {
    let (cqe, _) = a.deliver(&packet.frame());
    (u32::from_be_bytes(*cqe[12..].first_chunk().unwrap()), cqe[16], cqe[35].into())
}

#[test]
fn toeplitz_gives_the_published_hashes_whose_low_bits_choose_the_queue() {
    let mut a = Interface::open(1);
    for (source, destination, [of_addresses, of_all]) in VECTORS {
        for (protocol, transport) in [(TCP, 0x40), (UDP, 0x80)] {
            let packet = Packet::to(1, protocol, 20).between(source, destination);
            let network = if packet.source.is_ipv4() { 0x04 } else { 0x08 };
            spread(&mut a, &packet, ADDRESSES, false);
            assert_eq!(hash(&mut a, &packet), (of_addresses, network, of_addresses & 3), "{source}");
            spread(&mut a, &packet, ADDRESSES | PORTS, false);
            assert_eq!(hash(&mut a, &packet), (of_all, network | transport, of_all & 3), "{source}");
            let other = Packet { protocol: TCP + UDP - protocol, ..packet };
            assert_eq!(hash(&mut a, &other).0, of_addresses);
        }
    }
}

#[test]
fn a_symmetric_hash_is_that_of_the_or_and_the_xor_of_each_pair() {
    let mut a = Interface::open(1);
    let between = |source, destination| Packet::to(1, TCP, 20).between(source, destination);
    let (there, back) = (between("10.0.0.3:12", "10.0.0.5:10"), between("10.0.0.5:10", "10.0.0.3:12"));
    spread(&mut a, &there, ADDRESSES | PORTS, false);
    let expected = hash(&mut a, &between("10.0.0.7:14", "0.0.0.6:6"));
    spread(&mut a, &there, ADDRESSES | PORTS, true);
    assert_eq!([hash(&mut a, &there), hash(&mut a, &back)], [expected; 2]);
}

#[test]
fn a_table_of_queues_can_be_replaced() {
    let (mut a, (source, destination, _)) = (Interface::open(1), VECTORS[0]);
    let packet = Packet::to(1, TCP, 20).between(source, destination);
    let rqtn = spread(&mut a, &packet, ADDRESSES, false);
    let mut modify = *ModifyRqtIn::new().set_rqtn(rqtn).set_rqn_list(true);
    let list = [a.rqns[3], a.rqns[1]].map(u32::to_be_bytes);
    a.run(modify.set_ctx(*Rqtc::new().set_rqt_actual_size(2)), list.as_flattened()).unwrap();
    assert_eq!(a.steer(&packet.frame()), [3]);
}

fn udp_port(port: u16) -> MatchHeaders {
    *MatchHeaders::new().set_udp_dport(port)
}

fn for_port(port: u16) -> Vec<u8> {
    let mut packet = Packet::to(1, UDP, 20);
    packet.destination.set_port(port);
    packet.frame()
}

#[test]
fn the_lowest_index_wins_whatever_was_made_first() {
    let mut a = Interface::open(1);
    let (root, tirns) = (a.flow_table(0, None).unwrap(), a.tirns);
    a.set_root(root);
    let wide = a.flow_group(root, [8, 15], &udp_port(0xff00)).unwrap();
    let exact = a.flow_group(root, [2, 7], &udp_port(0xffff)).unwrap();
    for (group, index, port, queue) in [(wide, 8, 0x100, 1), (exact, 7, 0x105, 2), (exact, 3, 0x105, 3)] {
        a.set_entry(entry(root, group, index, &udp_port(port)), &[tir(tirns[queue])]).unwrap();
    }
    assert_eq!([0x105, 0x106, 0x205].map(|port| a.steer(&for_port(port))), [vec![3], vec![1], vec![]]);
    for (index, next) in [(3, &[2][..]), (7, &[1]), (8, &[])] {
        a.must(|_| *DeleteFteIn::new().set_table_id(root).set_flow_index(index));
        assert_eq!(a.steer(&for_port(0x105)), next);
    }
}

#[test]
fn a_miss_goes_on_and_an_entry_can_drop_tag_or_copy() {
    let mut a = Interface::open(1);
    let (last, tirns) = (a.table, a.tirns);
    let middle = a.flow_table(5, Some(last)).unwrap();
    let root = a.flow_table(1, Some(middle)).unwrap();
    a.set_root(root);
    let group = a.flow_group(root, [0, 1], &udp_port(0xffff)).unwrap();
    let tagged = |tag| {
        let mut command = entry(root, group, 1, &udp_port(2));
        *command.set_flow_context(*command.flow_context().set_flow_tag(tag))
    };
    let reached = |a: &mut Interface, port| {
        a.function.receive(&for_port(port));
        a.poll().iter().map(|cqe| (cqe.srqn_uidx(), cqe.qpn().0)).collect::<Vec<_>>()
    };
    a.set_entry(entry(root, group, 0, &udp_port(1)), &[]).unwrap();
    a.set_entry(tagged(0xabcd), &[tir(tirns[2]), table(last), tir(tirns[3])]).unwrap();
    let copies = |tag| vec![(2, tag), (3, tag), (0, tag)];
    assert_eq!([1, 2, 3].map(|port| reached(&mut a, port)), [vec![], copies(0xabcd), vec![(0, 0)]]);

    for (mask, tag, expected) in [(MODIFY_FLOW_TAG, 7, copies(7)), (MODIFY_DESTINATIONS, 8, vec![(1, 7)])] {
        a.set_entry(*tagged(tag).set_op_mod(MODIFY_ENTRY).set_modify_enable_mask(mask), &[tir(tirns[1])])
            .unwrap();
        assert_eq!(reached(&mut a, 2), expected);
    }
    a.must(|_| *ModifyFlowTableIn::new().set_table_id(middle).set_modify_field_select(MODIFY_TABLE_MISS));
    assert_eq!(reached(&mut a, 3), []);
    a.must(|_| *SetFlowTableRootIn::new().set_op_mod(DISCONNECT_ROOT));
    assert_eq!(reached(&mut a, 2), []);
}

#[test]
fn each_field_matches_the_frames_that_have_it() {
    type Field = fn(&mut MatchHeaders, bool) -> &mut MatchHeaders;
    let plain = Packet::to(1, UDP, 20);
    let tagged = |kind| Packet { tag: Some((kind, 0xa123)), ..plain.clone() };
    let (tcp, ipv6) = (Packet::to(1, TCP, 20), plain.clone().between("[::7]:1", "[1::]:2"));
    // Each sets a field to its mask or to its value. Then come a packet that has the value, and one that has not.
    let cases: [(Field, Packet, &Packet); 12] = [
        (|h, _| h.set_cvlan_tag(true), tagged(CUSTOMER), &tagged(SERVICE)),
        (|h, _| h.set_svlan_tag(true), tagged(SERVICE), &tagged(CUSTOMER)),
        (|h, mask| h.set_first_vid(if mask { 0xfff } else { 0x123 }), tagged(CUSTOMER), &plain),
        (|h, mask| h.set_first_prio(if mask { 7 } else { 5 }), tagged(CUSTOMER), &plain),
        (|h, mask| h.set_ethertype(if mask { !0 } else { 0x0800 }), tagged(CUSTOMER), &ipv6),
        (|h, _| h.set_dmac_47_16(1 << 24), Packet { to: [0xff; 6], ..plain.clone() }, &plain),
        (|h, mask| h.set_ip_version(if mask { 0xf } else { 6 }), ipv6.clone(), &plain),
        (|h, mask| h.set_ip_protocol(if mask { !0 } else { TCP }), tcp.clone(), &plain),
        (|h, mask| h.set_tcp_sport(if mask { !0 } else { 1000 }), tcp.clone(), &plain),
        (|h, _| h.set_tcp_flags(FIN.into()), Packet { flags: FIN | ACK, ..tcp.clone() }, &tcp),
        (|h, mask| h.set_src_ip(if mask { !0 } else { 7u128 }.to_be_bytes()), ipv6.clone(), &plain),
        (
            |h, mask| h.set_dst_ip(if mask { 0xffff_ffff } else { 0xc633_6402u128 }.to_be_bytes()),
            tcp.clone(),
            &ipv6,
        ),
    ];
    let mut a = Interface::open_as("pf,virtual", 1);
    a.set_port(PORT_UP);
    for (field, matching, other) in cases {
        let [mask, value] = [true, false].map(|mask| *field(&mut MatchHeaders::new(), mask));
        let root = a.flow_table(0, Some(a.table)).unwrap();
        let group = a.flow_group(root, [0, 0], &mask).unwrap();
        a.set_entry(entry(root, group, 0, &value), &[tir(a.tirns[1])]).unwrap();
        a.set_root(root);
        assert_eq!([&matching, other].map(|packet| a.steer(&packet.frame())), [[1], [0]], "{value:?}");
    }
}

#[test]
fn a_frame_loops_back_to_its_own_domain_only_where_that_is_allowed() {
    let mut a = Interface::open(1);
    let other = a.must(|_| AllocTransportDomainIn::new()).transport_domain();
    let foreign = a.tir(*Tirc::new().set_transport_domain(other).set_inline_rqn(a.rqns[3]));
    for (queue, allowed) in [(1, SELF_LOOPBACK_UNICAST), (2, SELF_LOOPBACK_MULTICAST)] {
        let mut modify = *ModifyTirIn::new().set_self_lb_en(true).set_tirn(a.tirns[queue]);
        a.must(|_| *modify.set_ctx(*Tirc::new().set_self_lb_block(allowed)));
    }
    a.forward_to(&[a.tirns[0], a.tirns[1], a.tirns[2], foreign].map(tir));
    for (to, on_wire, queues) in [(mac(1), 0, &[1, 3][..]), ([0xff; 6], 1, &[2, 3]), (mac(2), 1, &[])] {
        assert_eq!(a.send(&Packet { to, ..Packet::to(0, UDP, 20) }.frame()).len(), on_wire);
        assert_eq!(a.receivers(), queues);
    }
}
