//! The counters that a driver can query.

use hwmodel::Mac;
use hwmodel::cmd::{EthernetCounters, PpcntReg, QueryQCounterOut, QueryVportCounterOut, TrafficCounter};

use crate::device::Nic;
use crate::port::Stats;
use crate::port::frame::is_group;

macro_rules! queue_counters {
    ($($name:ident => $setter:ident,)*) => {
        /// One counter set for queue pairs. The device reports the low 32 bits of each.
        #[derive(Clone, Copy, Debug, Default)]
        pub(crate) struct QueueCounters {
            $(pub(crate) $name: u64,)*
        }

        impl QueueCounters {
            pub(crate) fn report(&self) -> QueryQCounterOut {
                *QueryQCounterOut::new()$(.$setter(self.$name as u32))*
            }

            fn add_totals(sets: &[Self], stats: &mut Stats) {
                stats.add([$((stringify!($name), sets.iter().map(|set| set.$name).sum()),)*]);
            }
        }
    };
}

queue_counters! {
    writes => set_rx_write_requests,
    reads => set_rx_read_requests,
    atomics => set_rx_atomic_requests,
    out_of_buffer => set_out_of_buffer,
    out_of_sequence => set_out_of_sequence,
    duplicates => set_duplicate_request,
    rnr_naks => set_rnr_nak_retry_err,
    sequence_naks => set_packet_seq_err,
    implied_naks => set_implied_nak_seq_err,
    timeouts => set_local_ack_timeout_err,
    failed_receives => set_resp_cqe_error,
    failed_sends => set_req_cqe_error,
}

/// Packets in the high half and octets in the low, so that one addition counts both.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Traffic(u128);

impl Traffic {
    #[inline(always)]
    pub(crate) fn count(&mut self, frame_len: usize) {
        self.count_run(1, frame_len);
    }

    #[inline(always)]
    pub(crate) fn count_run(&mut self, frames: u32, frame_len: usize) {
        let octets = u64::from(frames) * (frame_len + hwmodel::roce::ICRC_BYTES) as u64;
        self.0 += u128::from(frames) << 64 | u128::from(octets);
    }

    fn packets(self) -> u64 {
        (self.0 >> 64) as u64
    }

    fn octets(self) -> u64 {
        self.0 as u64
    }

    fn without(self, part: Self) -> Self {
        Self(self.0 - part.0)
    }

    fn report(self) -> TrafficCounter {
        *TrafficCounter::new().set_packets(self.packets()).set_octets(self.octets())
    }
}

/// The frames of Ethernet queues, one way.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct EthernetTraffic {
    unicast: Traffic,
    multicast: Traffic,
    broadcast: Traffic,
}

impl EthernetTraffic {
    pub(crate) fn count(&mut self, to: Mac, frame_len: usize) {
        match to {
            Mac([0xff, 0xff, 0xff, 0xff, 0xff, 0xff]) => &mut self.broadcast,
            _ if is_group(to) => &mut self.multicast,
            _ => &mut self.unicast,
        }
        .count(frame_len);
    }

    fn plus(self, roce: Traffic) -> Traffic {
        Traffic(self.unicast.0 + self.multicast.0 + self.broadcast.0 + roce.0)
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct PortCounters {
    pub(crate) sent: Traffic,
    pub(crate) received: Traffic,
    /// The parts of those two that were for a group. Unicast is the rest, so that its paths need not ask.
    pub(crate) multicast_sent: Traffic,
    pub(crate) multicast_received: Traffic,
    pub(crate) ethernet_sent: EthernetTraffic,
    pub(crate) ethernet_received: EthernetTraffic,
    /// Frames that arrived, and were longer than the MTU or than their buffer.
    pub(crate) too_long: u64,
    /// Frames that met a port that was down, or were longer than its MTU.
    pub(crate) unsent: Traffic,
    /// RoCE frames that were malformed, or that no queue pair wanted.
    pub(crate) dropped: Traffic,
    /// Those of the dropped frames that had a wrong invariant CRC.
    pub(crate) bad_icrc: u64,
}

impl PortCounters {
    pub(crate) fn report(&self) -> QueryVportCounterOut {
        *QueryVportCounterOut::new()
            .set_transmitted_ib_unicast(self.sent.without(self.multicast_sent).report())
            .set_received_ib_unicast(self.received.without(self.multicast_received).report())
            .set_transmitted_ib_multicast(self.multicast_sent.report())
            .set_received_ib_multicast(self.multicast_received.report())
            .set_transmit_errors(self.unsent.report())
            .set_received_errors(self.dropped.report())
            .set_transmitted_eth_unicast(self.ethernet_sent.unicast.report())
            .set_transmitted_eth_multicast(self.ethernet_sent.multicast.report())
            .set_transmitted_eth_broadcast(self.ethernet_sent.broadcast.report())
            .set_received_eth_unicast(self.ethernet_received.unicast.report())
            .set_received_eth_multicast(self.ethernet_received.multicast.report())
            .set_received_eth_broadcast(self.ethernet_received.broadcast.report())
    }

    pub(crate) fn of_ethernet_port(&self) -> EthernetCounters {
        let (sent, received) =
            (self.ethernet_sent.plus(self.sent), self.ethernet_received.plus(self.received));
        let high = |count: u64| (count >> 32) as u32;
        *EthernetCounters::new()
            .set_frames_transmitted_high(high(sent.packets()))
            .set_frames_transmitted_low(sent.packets() as u32)
            .set_octets_transmitted_high(high(sent.octets()))
            .set_octets_transmitted_low(sent.octets() as u32)
            .set_frames_received_high(high(received.packets()))
            .set_frames_received_low(received.packets() as u32)
            .set_octets_received_high(high(received.octets()))
            .set_octets_received_low(received.octets() as u32)
            .set_too_long_high(high(self.too_long))
            .set_too_long_low(self.too_long as u32)
    }

    /// InfiniBand's error counters stop at their largest value.
    pub(crate) fn errors(&self, mut register: PpcntReg) -> PpcntReg {
        let narrow = |count: u64| count.try_into().unwrap_or(u16::MAX);
        *register
            .set_port_rcv_errors(narrow(self.bad_icrc))
            .set_port_xmit_discards(narrow(self.unsent.packets()))
    }
}

impl Nic {
    pub(crate) fn stats(&self) -> Stats {
        let counters = &self.vport.counters;
        let &PortCounters { sent, received, unsent, dropped, bad_icrc, .. } = counters;
        let mut stats = Stats::default();
        stats.add([
            ("sent_frames", sent.packets()),
            ("sent_bytes", sent.octets()),
            ("received_frames", received.packets()),
            ("received_bytes", received.octets()),
            ("unsent_frames", unsent.packets()),
            ("dropped_frames", dropped.packets()),
            ("bad_icrc", bad_icrc),
            ("ethernet_sent_frames", counters.ethernet_sent.plus(Traffic::default()).packets()),
            ("ethernet_received_frames", counters.ethernet_received.plus(Traffic::default()).packets()),
        ]);
        QueueCounters::add_totals(&*self.counters, &mut stats);
        stats
    }
}
