//! The counters that a driver can query.

use hwmodel::cmd::{PpcntReg, QueryQCounterOut, QueryVportCounterOut, TrafficCounter};

use crate::device::Nic;
use crate::port::Stats;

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

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Traffic {
    packets: u64,
    octets: u64,
}

impl Traffic {
    #[inline(always)]
    pub(crate) fn count(&mut self, frame_len: usize) {
        self.packets += 1;
        self.octets += (frame_len + hwmodel::roce::ICRC_BYTES) as u64;
    }

    fn report(self) -> TrafficCounter {
        *TrafficCounter::new().set_packets(self.packets).set_octets(self.octets)
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct PortCounters {
    pub(crate) sent: Traffic,
    pub(crate) received: Traffic,
    /// Frames that met a port that was down.
    pub(crate) unsent: Traffic,
    /// RoCE frames that were malformed, or that no queue pair wanted.
    pub(crate) dropped: Traffic,
    /// Those of the dropped frames that had a wrong invariant CRC.
    pub(crate) bad_icrc: u64,
}

impl PortCounters {
    pub(crate) fn report(&self) -> QueryVportCounterOut {
        *QueryVportCounterOut::new()
            .set_transmitted_ib_unicast(self.sent.report())
            .set_received_ib_unicast(self.received.report())
            .set_transmit_errors(self.unsent.report())
            .set_received_errors(self.dropped.report())
    }

    /// InfiniBand's error counters stop at their largest value.
    pub(crate) fn errors(&self, mut register: PpcntReg) -> PpcntReg {
        let narrow = |count: u64| count.try_into().unwrap_or(u16::MAX);
        *register
            .set_port_rcv_errors(narrow(self.bad_icrc))
            .set_port_xmit_discards(narrow(self.unsent.packets))
    }
}

impl Nic {
    pub(crate) fn stats(&self) -> Stats {
        let PortCounters { sent, received, unsent, dropped, bad_icrc } = self.vport.counters;
        let mut stats = Stats::default();
        stats.add([
            ("sent_frames", sent.packets),
            ("sent_bytes", sent.octets),
            ("received_frames", received.packets),
            ("received_bytes", received.octets),
            ("unsent_frames", unsent.packets),
            ("dropped_frames", dropped.packets),
            ("bad_icrc", bad_icrc),
        ]);
        QueueCounters::add_totals(&*self.counters, &mut stats);
        stats
    }
}
